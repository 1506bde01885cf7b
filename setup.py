import os

from mlx import extension
from setuptools import setup

# Ninja comes from pip, whereas make may be missing.
os.environ.setdefault("CMAKE_GENERATOR", "Ninja")

setup(
    ext_modules=[extension.CMakeExtension("mlx_indexing._ext")],
    cmdclass={"build_ext": extension.CMakeBuild},
)
