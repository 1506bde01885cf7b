"""Which MLX a build is for, in made-up environments. `tools/check_installs.py` does real ones."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from email import message_from_string
from pathlib import Path

import mlx.core as mx
import pytest

import mlx_indexing as mi
from build_support.mlx_target import DEFAULT_BACKEND, NEWEST, OLDEST
from mlx_indexing import _mlx_check, _native
from mlx_indexing._native import INSTALLED_MLX
from mlx_indexing.patching import routing
from tests.support.process import run

ROOT = Path(__file__).parents[2]
HOOKS = """
import backend, json, sys
settings = json.loads(sys.argv[2])
requires = backend.get_requires_for_build_wheel(settings)
print(json.dumps([requires, backend.prepare_metadata_for_build_wheel(sys.argv[1], settings)]))
"""


def add_distribution(site, name, version, extra="", **files):
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{extra}"
    )
    for file, text in files.items():
        (folder / file).write_text(text)


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        self.python = str(folder / "venv/bin/python")
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))

    def add_mlx(self, version, *backends, is_from_pypi=True, has_headers=False):
        """The backends overwrite one another, as real ones do."""
        needs = f"Requires-Dist: mlx-cpu=={version}; extra == 'cpu'\n" * is_from_pypi
        add_distribution(self.site, "mlx", version, needs)
        (self.site / "mlx/lib").mkdir(parents=True)
        if backends or has_headers:
            (self.site / "mlx/share/cmake/MLX").mkdir(parents=True)
        for name in backends:
            (self.site / "mlx/lib/libmlx.so").write_text(name)
            add_distribution(self.site, name, version, RECORD=f"mlx/lib/libmlx.so,,{len(name)}\n")

    def run_hooks(self, has_setting=True, **variables):
        # In a copy, because setuptools writes beside the sources.
        project = self.folder / "project"
        for name in ("build_support", "mlx_indexing", "metal_kernels", "csrc/shared"):
            shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("*.so"))
        for name in ("pyproject.toml", "setup.py", "README.md"):
            shutil.copy(ROOT / name, project)
        # As pip does, build with the user's interpreter and lend it the build's requirements.
        paths = [project / "build_support", sysconfig.get_path("purelib")]
        settings = json.dumps({"python": self.python} if has_setting else None)
        inherited = {name: value for name, value in os.environ.items() if name != "UV"}
        return subprocess.run(
            [sys.executable if has_setting else self.python, "-c", HOOKS, self.folder, settings],
            env=inherited | {"PYTHONPATH": os.pathsep.join(map(str, paths))} | variables,
            cwd=project,
            capture_output=True,
            text=True,
        )

    def requirements(self, **options):
        """Those of the build, and those of the wheel that name MLX."""
        done = self.run_hooks(**options)
        assert done.returncode == 0, done.stderr
        of_build, name = json.loads(done.stdout.splitlines()[-1])
        metadata = message_from_string((self.folder / name / "METADATA").read_text())
        return of_build, [x for x in metadata.get_all("Requires-Dist") if re.match(r"mlx\S*==", x)]


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.mark.checkout
class TestTheBuild:
    @pytest.mark.parametrize("has_setting", [False, True])
    @pytest.mark.parametrize(
        ("version", "backends", "nanobind"),
        [
            ("0.32.2", ["mlx-metal"], "2.15.0"),
            ("0.32.4", ["mlx-cpu", "mlx-cuda-13"], "3.1.0"),
            ("0.32.3", ["mlx-cuda-12", "mlx-cpu"], "3.1.0"),
            ("0.100.0", ["mlx-cpu"], "3.1.0"),
        ],
    )
    def test_keeps_the_version_and_backend(
        self, environment, version, backends, nanobind, has_setting
    ):
        environment.add_mlx(version, *backends)
        assert environment.requirements(has_setting=has_setting) == (
            [f"nanobind=={nanobind}"],
            [f"mlx=={version}", f"{backends[-1]}=={version}"],
        )

    @pytest.mark.parametrize("version", [None, "0.32.3"])
    def test_adds_what_is_missing(self, environment, version):
        if version:
            environment.add_mlx(version)
        pins = [f"{name}=={version or NEWEST}" for name in ("mlx", DEFAULT_BACKEND)]
        assert environment.requirements() == (["nanobind==3.1.0", *pins], pins)

    def test_adds_no_backend_to_an_mlx_built_from_source(self, environment):
        add_distribution(environment.site, "mlx-metal", NEWEST)  # left from an earlier install
        version = "0.32.5.dev20270101+abc"
        environment.add_mlx(version, is_from_pypi=False, has_headers=True)
        assert environment.requirements() == (["nanobind==3.1.0"], [f"mlx=={version}"])

    def test_refuses_an_older_mlx(self, environment):
        environment.add_mlx("0.32.1", "mlx-cuda-13")
        advice = f"`pip install mlx=={NEWEST} mlx-cuda-13=={NEWEST}`"
        assert advice in environment.run_hooks().stderr

    def test_refuses_an_mlx_without_headers(self, environment):
        environment.add_mlx(NEWEST, is_from_pypi=False)
        assert "no C++ headers" in environment.run_hooks().stderr

    def test_does_not_guess_under_uv(self, environment):
        assert "-C python=" in environment.run_hooks(has_setting=False, UV="uv").stderr

    def test_nor_in_a_venv_of_pips_own(self, tmp_path):
        hidden = Environment(tmp_path / "pip-build-env-x")
        assert "-C python=" in hidden.run_hooks(has_setting=False).stderr

    @pytest.mark.parametrize("page", ["README.md", "docs/install.md"])
    def test_the_manual_has_the_tested_range(self, page):
        assert f"{OLDEST} to {NEWEST}" in (ROOT / page).read_text()


@pytest.mark.parametrize(
    ("change", "installed"),
    [
        ("mx.__version__ = '9.9.9'", "MLX 9.9.9"),
        ("import importlib.metadata as m; m.Distribution.name = 'other'", "with other"),
    ],
)
def test_another_mlx_is_refused_before_the_extension_loads(change, installed):
    script = "try: import mlx_indexing\nfinally: print('mlx_indexing._ext' in sys.modules)"
    done = run(script, prelude=f"import sys, mlx.core as mx; {change}\n")
    assert done.stdout == "False\n"
    assert re.search(f"ImportError: .*built for {INSTALLED_MLX}, but .*{installed}", done.stderr)
    assert "--no-cache-dir" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///my%20clone", "dir_info": {"editable": True}}, ["-e", "/my clone"]),
        ({"url": "file:///a.tar.gz", "archive_info": {}}, ["/a.tar.gz"]),
        ({"url": "ssh://h/a", "vcs_info": {"vcs": "git", "commit_id": "1f"}}, ["git+ssh://h/a@1f"]),
        ({"url": "file:///a.whl", "archive_info": {}}, ["PATH_OR_GIT_URL_OF_MLX_INDEXING"]),
    ],
)
def test_the_rebuild_command_names_the_source(tmp_path, monkeypatch, installer, origin, source):
    files = {"INSTALLER": installer + "\n", "direct_url.json": json.dumps(origin)}
    add_distribution(tmp_path, "mlx_indexing", "1", **files)
    monkeypatch.syspath_prepend(tmp_path)
    command = shlex.split(_mlx_check.rebuild_command())
    assert command[0] == ("uv" if installer == "uv" else sys.executable)
    assert command[-len(source) :] == source


def test_on_cuda_the_patch_leaves_mlx_alone_and_says_so_once(monkeypatch):
    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
    routing._warn_once_about_cuda.cache_clear()
    stock = mx.take, mx.array.__getitem__
    with pytest.warns(RuntimeWarning, match="CUDA") as caught, mi.patch(), mi.patch(mlx_lm=True):
        assert (mx.take, mx.array.__getitem__) == stock
    assert [warning.filename for warning in caught] == [__file__]


def test_the_patch_adds_no_name_that_mlx_lacks(monkeypatch):
    monkeypatch.delattr(mx, "unique", raising=False)
    with mi.patch():
        assert not hasattr(mx, "unique")


def test_a_build_for_another_cpu_is_refused(monkeypatch):
    monkeypatch.setattr(_native.ext, "simd_levels", list)
    with pytest.raises(ImportError, match="CMAKE_ARGS=-DMI_X86_LEVELS=all "):
        _native._cap_simd_level("avx512")
