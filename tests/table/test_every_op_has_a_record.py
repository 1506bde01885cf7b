"""A public op with no record would escape all the generic tests."""

import inspect

import mlx_indexing as mi
from tests.table import BY_NAME

NOT_OPS = {"check", "eval", "get_num_threads", "set_num_threads", "patch", "unpatch"}
# These have tests of their own, in ops/test_getitem_setitem.py and sampler/.
TESTED_APART = {
    *("getitem", "setitem"),
    *("sample", "filter_logits", "apply_penalties", "top_logprobs", "verify_draft"),
    *("make_sampler", "make_logits_processors"),
}


def test_every_op_has_a_record():
    functions = {name for name in mi.__all__ if inspect.isroutine(getattr(mi, name))}
    assert functions - set(BY_NAME) == NOT_OPS | TESTED_APART
