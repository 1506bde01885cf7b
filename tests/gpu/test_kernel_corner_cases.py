"""The Metal kernels agree with the CPU's on tools/corner_cases.py."""

import mlx.core as mx
import pytest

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


if mx.metal.is_available():

    @pytest.mark.parametrize("case", CASES)
    def test_the_gpu_agrees_with_the_cpu(case):
        expected = on_cpu(case)
        with mx.stream(mx.gpu):
            assert_agrees(outcome(case), expected)
