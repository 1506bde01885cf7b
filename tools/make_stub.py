"""Writes mlx_indexing/_ext.pyi from the built extension: `python -m tools.make_stub`."""

from pathlib import Path

from nanobind.stubgen import StubGen

from mlx_indexing import _ext

STUB = Path(__file__).parents[1] / "mlx_indexing" / "_ext.pyi"
HEADER = '"""Written by tools/make_stub.py. csrc/primitives/ops.h describes the ops."""\n\n'


def stub() -> str:
    generator = StubGen(_ext, quiet=True)
    generator.put(_ext)
    return HEADER + generator.get()


if __name__ == "__main__":
    STUB.write_text(stub())
