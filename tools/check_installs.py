"""Installs the checkout's last commit as users would: `python -m tools.check_installs [case ...]`.

Each case has a fresh environment, and most take a whole build.
"""

import argparse
import json
import platform
import shlex
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable
from functools import partial
from pathlib import Path

from build_support.mlx_target import DEFAULT_BACKEND, NANOBIND_FOR_MLX, NEWEST, OLDEST

ROOT = Path(__file__).parents[1]


class Environment:
    """Its commands run outside the checkout."""

    def __init__(self, folder: Path) -> None:
        venv.create(folder / "venv", with_pip=True, symlinks=True)
        self.folder, self.python = folder, str(folder / "venv/bin/python")

    def run(self, *command: str) -> str:
        print("+", shlex.join(command), flush=True)
        return subprocess.check_output(command, cwd=self.folder, text=True)

    def pip(self, *arguments: str) -> str:
        return self.run(self.python, "-m", "pip", *arguments)

    def add_mlx(self, version: str, backend: str = DEFAULT_BACKEND) -> None:
        self.pip("install", "-q", "--no-deps", f"mlx=={version}", f"{backend}=={version}")

    def mlx_packages(self) -> dict[str, str]:
        listed = json.loads(self.pip("list", "--format=json"))
        versions = {each["name"].replace("_", "-"): each["version"] for each in listed}
        return {x: v for x, v in versions.items() if x.startswith("mlx") and x != "mlx-indexing"}

    def check(self, version: str) -> None:
        found = self.mlx_packages()
        assert found == {"mlx": version, DEFAULT_BACKEND: version}, found
        print(self.run(self.python, "-m", "mlx_indexing", "selftest"))


def git_url() -> str:
    """With a commit, so that pip caches the wheel."""
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    return f"git+{ROOT.as_uri()}@{commit}"


def beside(version: str, environment: Environment) -> None:
    environment.add_mlx(version)
    environment.pip("install", "-q", "--no-cache-dir", git_url())
    environment.check(version)


def from_an_sdist_without_mlx(environment: Environment) -> None:
    environment.pip("install", "-q", "build")
    environment.run(environment.python, "-m", "build", "--sdist", "--outdir", ".", str(ROOT))
    environment.pip("install", "-q", "--no-cache-dir", str(*environment.folder.glob("*.tar.gz")))
    environment.check(NEWEST)


def after_an_upgrade(environment: Environment, with_uv: bool) -> None:
    """The command in the ImportError must rebuild, though the installer has cached a wheel."""
    environment.add_mlx(OLDEST)
    python, cache = environment.python, f"--cache-dir={environment.folder / 'cache'}"
    if with_uv:
        setting = f"python={python}"
        environment.run("uv", "pip", "install", cache, "--python", python, "-C", setting, git_url())
    else:
        environment.pip("install", "-q", cache, git_url())
    environment.check(OLDEST)
    environment.add_mlx(NEWEST)
    attempt = [python, "-c", "import mlx_indexing"]
    refusal = subprocess.run(attempt, cwd=environment.folder, capture_output=True, text=True).stderr
    assert "ImportError" in refusal, refusal
    environment.run(*shlex.split(refusal.splitlines()[-1]))
    environment.check(NEWEST)


def beside_cuda(environment: Environment) -> None:
    """A dry run, which needs neither a GPU nor NVIDIA's gigabytes."""
    environment.add_mlx(OLDEST, "mlx-cuda-13")
    report = environment.pip("install", "-q", "--dry-run", "--no-deps", "--report=-", git_url())
    (package,) = json.loads(report)["install"]
    needed = [line for line in package["metadata"]["requires_dist"] if "extra ==" not in line]
    # pip leaves alone what already satisfies a requirement.
    installed = {f"{name}=={version}" for name, version in environment.mlx_packages().items()}
    assert {line for line in needed if line.startswith("mlx")} == installed, needed
    print(f"It requires {needed}.")


def too_old(environment: Environment) -> None:
    environment.add_mlx("0.32.1")
    command = [environment.python, "-m", "pip", "install", "--no-cache-dir", git_url()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and f"needs MLX {OLDEST} or later" in done.stderr, done.stderr


CASES: dict[str, Callable[[Environment], None]] = {
    **{version: partial(beside, version) for version in NANOBIND_FOR_MLX},
    "sdist": from_an_sdist_without_mlx,
    "upgrade": partial(after_an_upgrade, with_uv=False),
    "upgrade-with-uv": partial(after_an_upgrade, with_uv=True),
    "too-old": too_old,
    **({"cuda": beside_cuda} if platform.system() == "Linux" else {}),
}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default all: {', '.join(CASES)}")
    names = parser.parse_args(argv).cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](Environment(Path(folder)))
        print(f"{name}: passed", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
