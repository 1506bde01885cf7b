"""The Metal kernels agree with the CPU's on tools/corner_cases.py."""

import pytest

from tests.support.backends import BACKENDS, use
from tests.support.marks import METAL_TOOLING
from tools.corner_cases import CASES, assert_agrees, check, on_cpu, outcome
from tools.stand_ins import Emulated


class TestInTheEmulator:
    pytestmark = METAL_TOOLING

    @pytest.mark.parametrize("case", CASES)
    def test_it_agrees_with_the_cpu(self, case):
        check(case, Emulated())

    @pytest.mark.parametrize("case", [case for case in CASES if "many spans" not in case])
    def test_buffers_need_not_be_aligned(self, case):
        """MLX adopts NumPy's memory wherever it lies, and gives it an offset of 0."""
        check(case, Emulated(displacement=0))


if REAL_GPUS := [gpu for gpu in BACKENDS if gpu.values[0] in ("gpu", "cuda")]:

    @pytest.mark.parametrize("gpu", REAL_GPUS)
    @pytest.mark.parametrize("case", CASES)
    def test_the_gpu_agrees_with_the_cpu(case, gpu):
        expected = on_cpu(case)
        with use(gpu):
            assert_agrees(outcome(case), expected)
