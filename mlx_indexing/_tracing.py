"""What changes for an op while `mx.compile` or `mx.vmap` traces it."""

import mlx.core as mx

from mlx_indexing._native import ext


def may_change_shape(a: mx.array) -> bool:
    """Whether a shapeless compilation may replay the ops on `a` with another shape."""
    return ext.is_tracer(a) and ext.is_tracing_shapeless()


def evaluated(scalar: mx.array, refusal: str) -> int:
    """Evaluates an integer, or raises `refusal` where compile or vmap is tracing it."""
    try:
        ext.evaluate_now(scalar)
        return int(scalar)
    except (ValueError, RuntimeError) as error:
        if not ext.is_tracer(scalar):
            raise
        raise ValueError(refusal) from error


def concrete(op: str, argument: str, scalar: mx.array) -> int:
    """Evaluates a size that depends on data."""
    return evaluated(
        scalar,
        f"[{op}] the result's shape depends on data, which compile and vmap cannot see: "
        f"pass {argument}=",
    )
