"""The default number of threads under a container's CPU quota."""

import pytest

from mlx_indexing._cpu_quota import cpu_quota
from tests.support.process import output_of


def version_1(folder, quota):
    return {
        f"cpu/{folder}cpu.cfs_quota_us": f"{quota}\n",
        f"cpu/{folder}cpu.cfs_period_us": "1000\n",
    }


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/a/b", {"a/cpu.max": "3000 1000\n", "a/b/cpu.max": "8000 1000\n"}, 3),
        ("2:cpu,cpuacct:/docker/hidden\n0::/", version_1("", 4000), 4),
        ("3:cpuset:/b\n1:cpu:/a", version_1("a/", -1) | version_1("b/", 1000), None),
        (None, {}, None),
    ],
)
def test_the_quota(tmp_path, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores


def test_the_quota_only_lowers_the_default():
    def default_under(quota):
        fake = f"types.SimpleNamespace(cpu_quota=lambda: {quota})"
        prelude = f"import sys, types; sys.modules['mlx_indexing._cpu_quota'] = {fake}\n"
        return int(output_of("import mlx_indexing as mi; print(mi.get_num_threads())", prelude))

    assert default_under(1) == 1
    assert default_under(9999) == default_under(None)
