"""Runs Metal kernels on the CPU and reports anything that a GPU might punish.

compiler.py turns MSL into a shared library whose every device and threadgroup access goes through
runtime/memory.h. runtime/scheduler.h runs each thread as a fiber, in a shuffled order.
"""

from tools.emulator.emulator import Counts, Emulator, Violation
from tools.msl.build import CompileError

__all__ = ["CompileError", "Counts", "Emulator", "Violation"]
