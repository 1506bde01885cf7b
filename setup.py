"""Builds the extension with CMake, for the MLX that `build_support/mlx_target.py` chooses."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "build_support"))

from mlx_target import RECORD_NAME, choose_target  # noqa: E402

TARGET = choose_target()


class CMakeBuild(build_ext):
    """MLX has such a class, but it is out of a build's reach in the user's environment."""

    def build_extension(self, ext: Extension) -> None:
        # A folder for each MLX, since an upgrade need not give its headers newer dates.
        work = Path(self.build_temp, "-".join(filter(None, TARGET.mlx))).resolve()
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            # Ninja comes from pip, whereas make may be missing.
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
            "Python_EXECUTABLE": sys.executable,
            "MI_MLX_FOLDER": TARGET.find_folder(),
        }
        options = [f"-D{name}={value}" for name, value in settings.items()]
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT, "-B", work, *options], check=True)
        subprocess.run(["cmake", "--build", work], check=True)
        result = Path(self.get_ext_fullpath(ext.name))
        result.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(work / result.name, result)

    def run(self) -> None:
        super().run()
        record = Path(self.get_ext_fullpath(self.extensions[0].name)).with_name(RECORD_NAME)
        record.write_text(json.dumps(TARGET.mlx._asdict()))


setup(
    ext_modules=[Extension("mlx_indexing._ext", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    install_requires=[
        # MLX's C++ ABI changes between patch releases, so these pins are exact.
        *TARGET.mlx.requirements(),
        "numpy>=1.26",
        f"{TARGET.nanobind()}; extra == 'test'",
    ],
)
