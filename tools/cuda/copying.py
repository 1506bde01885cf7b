"""Runs plans on a device with memory of its own: the arrays go in, and the results come back."""

import ctypes
from typing import NamedTuple

from tools.stand_ins import ALIGNMENT, PlanExecutor


class Region(NamedTuple):
    """The host's bytes from `start` up to `end`, and their copy on the device."""

    start: int
    end: int
    allocation: object  # freed with the region
    shift: int  # from a host address to the device's


def joined_spans(operands):
    """The spans of bytes that `operands` cover, with those that overlap made one.

    An output may have taken over an input's buffer, and a plan may rely on their being the same.
    """
    spans = []
    for start, end in sorted((x.address + x.low, x.address + x.high) for x in operands if x.high):
        if spans and start < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    return spans


class LoadedPlan:
    """A plan with its operands on the device. `launch()` runs it there, as often as wanted."""

    def __init__(self, device, plan, operands, displacement):
        self._device, self._plan, self._operands = device, plan, operands
        self._regions = [self._copy_in(*span, displacement) for span in joined_spans(operands)]
        self.launch = device.prepare(plan, [self._on_device(x) for x in operands])

    def _copy_in(self, start, end, displacement):
        # The planner chose the width of its accesses by this remainder. Nothing pads the far end,
        # so that a sanitizer sees an overrun.
        padding = (start + displacement) % ALIGNMENT
        allocation = self._device.allocate(padding + end - start)
        self._device.upload(allocation.ptr + padding, start, end - start)
        return Region(start, end, allocation, allocation.ptr + padding - start)

    def _on_device(self, operand):
        """The address of its first element, or 0 if it has none."""
        for region in self._regions:
            if region.start <= operand.address < region.end:
                return operand.address + region.shift
        return 0

    def copy_out(self):
        bindings = [binding for step in self._plan["dispatches"] for binding in step["bindings"]]
        written = {binding["slot"] for binding in bindings if binding.get("write")}
        for slot, x in enumerate(self._operands):
            if slot in written and x.high:
                self._device.download(x.address + x.low, self._on_device(x) + x.low, x.high - x.low)


class Copying(PlanExecutor):
    """Runs plans on one of devices.py. If it `keeps_loaded` plans, they can be launched again."""

    def __init__(self, device, keeps_loaded=False):
        super().__init__()
        self._device, self._keeps_loaded = device, keeps_loaded
        self.loaded = []
        self.flagged = False  # whether a kernel said that it may have met a fault

    def compile(self, library):
        self._device.compile(library)

    def execute(self, plan, operands):
        loaded = LoadedPlan(self._device, plan, operands, self.displacement)
        loaded.launch()
        loaded.copy_out()
        self.flagged |= bool(ctypes.c_uint32.from_address(operands[-1].address).value)
        if self._keeps_loaded:
            self.loaded.append(loaded)
