"""A container's CPU quota, which Linux keeps in control groups and not in the affinity mask."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def _quotas(root: Path) -> Iterator[float]:
    """Those of the process's group and of its ancestors, in cores."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = "", ["cpu.max"]  # version 2
        elif "cpu" in controllers.split(","):
            mount, files = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        path = PurePosixPath(group).relative_to("/")
        for ancestor in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / mount / ancestor
            # A group may be hidden, and one with no limit says "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield quota / period


def cpu_quota(root: Path = Path("/")) -> int | None:
    """Rounded up to whole cores. None if there is no limit."""
    try:
        return math.ceil(min(_quotas(root)))
    except (OSError, ValueError):
        return None
