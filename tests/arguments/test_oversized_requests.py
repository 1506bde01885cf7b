"""A request that cannot be met is refused before anything is allocated."""

import json

import pytest

from tests.support import process

pytestmark = pytest.mark.resources

IMPOSSIBLE = (
    "mi.bincount(mx.array([2**40]))",
    "mi.bincount(mx.array([2**62]))",
    "mi.bincount(mx.array(np.array([2**64 - 1], np.uint64)))",
    "mi.bincount(x, minlength=2**40)",
    "mi.bincount(x, length=2**70)",
    "mi.repeat(x, 2**40)",
    "mi.repeat(x, 2**30)",
    "mi.repeat(x, mx.array([2**40, 1, 1, 1]))",
    "mi.repeat(x, mx.array([2**30] * 4))",
    "mi.repeat(x, mx.array([2**62] * 4))",
    "mi.repeat(x, x, size=2**40)",
    "mi.repeat(wide, mx.array([2**20] * 4), axis=0)",
    "mi.nonzero(x, size=2**40)",
    "mi.argwhere(x, size=2**62)",
    "mi.masked_select(x, x > 0, size=2**40)",
    "mi.unique(x, 2**40)",
    "mi.arange(2**40)",
    "mi.arange(0, 1, 1e-300)",
    "mi.group_by(x, 2**40)",
    "mi.gather_blocks(x, [2**40], [[(0, 4, 0)]])",
    "mi.gather_blocks(wide, [2**30, 2**30], [[(0, 4, 0)], [(0, 4, 0)]])",
    "mi.take(wide, mx.zeros(2**20, mx.int32), axis=0)",
    "mi.embedding(wide, mx.zeros(2**20, mx.int32))",
    "mi.segment_reduce(wide, mx.zeros(2**20, mx.int32))",
    "mi.where(wide[0, :, None], wide[0], 0)",
)

SCRIPT = f"""
import json, resource, sys
x, wide = mx.arange(4), mx.broadcast_to(mx.array(1.0), (4, 2**20))
mi.eval(mi.cumsum(x), wide)
if sys.platform == "linux":
    # Relative to what is mapped already, which under a sanitizer is terabytes.
    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (2 << 30),) * 2)
for request in {IMPOSSIBLE}:
    mx.reset_peak_memory()
    try:
        eval(request)
        outcome = "accepted"
    except (MemoryError, ValueError) as error:
        outcome = str(error)
    except Exception as error:
        outcome = repr(error)
    print(json.dumps([request, [outcome, mx.get_peak_memory()]]), flush=True)
assert mi.cumsum(x).tolist() == [0, 1, 3, 6]
"""


@pytest.fixture(scope="module")
def run():
    return process.run(SCRIPT)


@pytest.mark.parametrize("request_", IMPOSSIBLE)
def test_it_is_refused_at_the_call(run, request_):
    message, peak = dict(map(json.loads, run.stdout.splitlines()))[request_]
    assert message.startswith(f"[{request_[3 : request_.index('(')]}] ")
    assert peak < 1 << 24


def test_everything_works_afterwards(run):
    assert run.returncode == 0, run.stderr
