"""Jobs over NumPy arrays, planned by the same C++ as in the extension. See csrc/core/jobs.h."""

import ctypes
import json

import numpy as np

from tools.native.build import planner

KINDS = [
    "Gather",
    "Scatter",
    "Select",
    "Scan",
    "Arange",
    "Segment",
    "SegmentIds",
    "Compact",
    "TopK",
    "Sort",
    "Search",
    "Sample",
    "SegmentSoftmax",
]
TYPES = [
    np.dtype(code)
    for code in ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "V2", "c8"]
]
ASSIGN, SUM, PROD, MIN, MAX, LOGADDEXP, AFFINE = range(7)
RAISE, DROP = (0, 1), (1, 0)


def owner(view):
    return view if view.base is None else owner(view.base)


class Job:
    """Fields are arrays (None if left out), integers, tuples for structs and lists for vectors."""

    def __init__(self, kind, *fields):
        self.arrays = []
        words = np.array([KINDS.index(kind), *self._encode(fields)], np.int64)
        plan_as_json = ctypes.CDLL(planner()).plan_as_json
        plan_as_json.restype = ctypes.c_char_p
        self.plan = json.loads(plan_as_json(words.ctypes, len(self.arrays) + 1))

    def slot(self, view):
        return [id(array) for array in self.arrays].index(id(owner(view)))

    def _encode(self, field):
        if field is None:
            return [-1, 0, 0, 0, 0, 0]
        if isinstance(field, tuple | list):
            words = [word for item in field for word in self._encode(item)]
            return [len(field), *words] if isinstance(field, list) else words
        if not isinstance(field, np.ndarray):
            return [int(field)]
        if not any(array is owner(field) for array in self.arrays):
            self.arrays.append(owner(field))
        strides = [stride // field.itemsize for stride in field.strides]
        layout = [field.ndim, *field.shape, field.ndim, *strides]
        shift = field.ctypes.data - owner(field).ctypes.data
        return [self.slot(field), TYPES.index(field.dtype), *layout, 0, shift]


def rows_at(dense, table, indices, bounds):
    """The Indexing in which dense[i] meets table[indices[i]]."""
    beside = np.broadcast_to(np.moveaxis(table, 0, -1), (*dense.shape, len(table)))
    return dense, beside, [np.broadcast_to(indices[:, None], dense.shape)], bounds
