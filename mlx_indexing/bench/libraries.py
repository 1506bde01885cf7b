"""How each contestant takes its inputs, applies transforms and finishes its work."""

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from .case import Data, Expression, Variant


def _optional(name: str) -> Any:
    installed = importlib.util.find_spec(name.partition(".")[0]) is not None
    return importlib.import_module(name) if installed else None


torch = _optional("torch")
functional = _optional("torch.nn.functional")
jax = _optional("jax")
jnp = _optional("jax.numpy")
lax = _optional("jax.lax")
mlx_lm_sampling = _optional("mlx_lm.sample_utils")


def on_gpu() -> bool:
    return bool(mx.default_device().type == mx.gpu)


def torch_device() -> Any:
    """PyTorch's GPU when MLX is on its own, otherwise None."""
    return torch.accelerator.current_accelerator(check_available=True) if on_gpu() else None


class Library:
    """NumPy, and the interface of the others."""

    module: Any = np

    def supports(self, variant: Variant) -> bool:
        return variant.dtype != "bfloat16" and variant.transform != "backward"

    def load(self, data: Data, variant: Variant) -> Any:
        return data.copy()

    def to_numpy(self, array: Any) -> Data:
        return np.asarray(array)

    def finish(self, result: Any) -> None:
        """Waits until `result` is computed."""

    def vjp(self, function: Expression, primals: Sequence[Any], cotangent: Any) -> Sequence[Any]:
        """The function's value, then the gradient of each primal."""
        raise TypeError("NumPy has no gradients")

    def vmap(self, function: Expression) -> Expression:
        return lambda *batches: np.stack([function(*args) for args in zip(*batches, strict=True)])

    def compile(self, function: Expression, variant: Variant, in_place: bool) -> Expression:
        return function


class Mlx(Library):
    module = mx

    def supports(self, variant: Variant) -> bool:
        return True

    def load(self, data: Data, variant: Variant) -> Any:
        name = {"float32": variant.dtype, "int64": variant.index}.get(data.dtype.name)
        array = mx.array(data, dtype=getattr(mx, name) if name else None)
        mx.eval(array)
        return array

    def to_numpy(self, array: Any) -> Data:
        return np.asarray(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)

    def finish(self, result: Any) -> None:
        mx.eval(result)

    def vjp(self, function: Expression, primals: Sequence[Any], cotangent: Any) -> Sequence[Any]:
        values, gradients = mx.vjp(function, list(primals), [cotangent])
        return [*values, *gradients]

    def vmap(self, function: Expression) -> Expression:
        return mx.vmap(function)

    def compile(self, function: Expression, variant: Variant, in_place: bool) -> Expression:
        return mx.compile(function) if variant.transform == "compiled" else function


class Torch(Library):
    """Eager PyTorch."""

    module = torch

    def supports(self, variant: Variant) -> bool:
        return True

    def load(self, data: Data, variant: Variant) -> Any:
        dtype = getattr(torch, variant.dtype) if data.dtype == np.float32 else None
        return torch.from_numpy(data).to(torch_device(), dtype, copy=True)

    def to_numpy(self, array: Any) -> Data:
        array = array.detach().cpu()
        return np.asarray((array.float() if array.dtype == torch.bfloat16 else array).numpy())

    def finish(self, result: Any) -> None:
        if torch_device() is not None:
            torch.accelerator.synchronize()

    def vjp(self, function: Expression, primals: Sequence[Any], cotangent: Any) -> Sequence[Any]:
        leaves = [primal.detach().requires_grad_() for primal in primals]
        value = function(*leaves)
        return [value, *torch.autograd.grad(value, leaves, cotangent)]

    def vmap(self, function: Expression) -> Expression:
        mapped: Expression = torch.vmap(function)
        return mapped


class Jax(Library):
    """JAX, always under jit."""

    module = jnp

    def supports(self, variant: Variant) -> bool:
        return True

    def load(self, data: Data, variant: Variant) -> Any:
        dtype = {"float32": variant.dtype, "int64": "int32"}.get(data.dtype.name)
        return jnp.array(data, dtype).block_until_ready()

    def to_numpy(self, array: Any) -> Data:
        data = np.asarray(array)
        return data.astype(np.float32) if array.dtype == jnp.bfloat16 else data

    def finish(self, result: Any) -> None:
        jax.block_until_ready(result)

    def vjp(self, function: Expression, primals: Sequence[Any], cotangent: Any) -> Sequence[Any]:
        value, pull_back = jax.vjp(function, *primals)
        return [value, *pull_back(cotangent)]

    def vmap(self, function: Expression) -> Expression:
        mapped: Expression = jax.vmap(function)
        return mapped

    def compile(self, function: Expression, variant: Variant, in_place: bool) -> Expression:
        jitted: Expression = jax.jit(function, donate_argnums=(0,) if in_place else ())
        return jitted


LIBRARIES = {"ours": Mlx(), "mlx": Mlx(), "torch": Torch(), "numpy": Library(), "jax": Jax()}
INSTALLED_PEERS = [
    name for name, library in LIBRARIES.items() if name != "ours" and library.module is not None
]
