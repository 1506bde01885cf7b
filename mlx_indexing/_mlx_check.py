"""Refuses any MLX but the one that the extension was built for, and says how to rebuild."""

import importlib.metadata
import json
import shlex
import sys
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from mlx_indexing._installed_mlx import RECORD_NAME, Mlx, installed_backend, name_of

_UNKNOWN_SOURCE = "PATH_OR_GIT_URL_OF_MLX_INDEXING"


def _source(origin_text: str | None) -> list[str]:
    """Where the package came from, by the installer's record, as arguments of `pip install`."""
    origin = json.loads(origin_text or "{}")
    url = origin.get("url", "")
    if not url or urlparse(url).path.endswith(".whl"):
        return [_UNKNOWN_SOURCE]
    if vcs := origin.get("vcs_info"):
        return [f"{vcs['vcs']}+{url}@{vcs['commit_id']}"]
    place = url2pathname(urlparse(url).path) if url.startswith("file:") else url
    return ["-e", place] if origin.get("dir_info", {}).get("editable") else [place]


def rebuild_command() -> str:
    """It bypasses the installer's cache, which holds a wheel for the old MLX."""
    # A checkout's own egg-info may be found first, and names no installer.
    candidates = importlib.metadata.distributions(name="mlx_indexing")
    package = next((each for each in candidates if each.read_text("INSTALLER")), None)
    installer = (package and package.read_text("INSTALLER")) or ""
    source = _source(package.read_text("direct_url.json") if package else None)
    python = sys.executable
    if installer.strip() == "uv":
        command = ["uv", "pip", "install", "--python", python]
    else:
        command = [python, "-m", "pip", "install"]
    options = [
        f"--config-settings=python={python}",
        "--force-reinstall",
        "--no-deps",
        "--no-cache-dir",
    ]
    return shlex.join([*command, *options, *source])


def check_mlx(loaded_version: str) -> Mlx:
    """MLX's ABI changes between patch releases. A mismatch loads, then hangs or corrupts memory."""
    installed = Mlx(loaded_version, name_of(installed_backend()))
    record = Path(__file__).resolve().with_name(RECORD_NAME)
    built_for = Mlx(**json.loads(record.read_text())) if record.exists() else None
    if installed != built_for:
        state = f"was built for {built_for}" if built_for else "has not been built"
        raise ImportError(
            f"mlx_indexing {state}, but {installed} is installed. To build it for that, run\n"
            f"    {rebuild_command()}"
        )
    return installed
