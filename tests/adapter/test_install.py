"""Which parts of mlx-lm `patch(mlx_lm=True)` replaces, and that it puts them back."""

import importlib
import sys
import types

import mlx.core as mx
import pytest
from mlx_lm import sample_utils, server

import mlx_indexing as mi
from mlx_indexing.lm import adapter

generate = importlib.import_module("mlx_lm.generate")


def snapshot():
    modules = [module for name, module in sys.modules.items() if name.startswith("mlx_lm")]
    classes = [x for module in modules for x in vars(module).values() if isinstance(x, type)]
    return {(owner, name): id(x) for owner in modules + classes for name, x in vars(owner).items()}


def test_this_mlx_lm_is_known():
    for part in adapter.PARTS:
        assert adapter.fingerprint(part) in part.fingerprints, part.title


def test_the_makers_are_ours_wherever_mlx_lm_imported_them(monkeypatch):
    stock = sample_utils.make_sampler
    with mi.patch(mlx_lm=True):
        assert generate.make_sampler is server.make_sampler is mi.make_sampler
        assert server.make_logits_processors is mi.make_logits_processors
        latecomer = types.ModuleType("mlx_lm.latecomer")
        exec("from mlx_lm.sample_utils import make_sampler", vars(latecomer))
        monkeypatch.setitem(sys.modules, latecomer.__name__, latecomer)
        assert latecomer.make_sampler is mi.make_sampler
    assert latecomer.make_sampler is generate.make_sampler is stock


def test_it_lasts_as_long_as_a_patch_that_asked_for_it():
    for part in adapter.PARTS:
        importlib.import_module(part.module)
    before = snapshot()
    with mi.patch():
        assert snapshot() == before
        with mi.patch(mlx_lm=True):
            during = snapshot()
            with mi.patch(mode="clip"), mi.patch(mlx_lm=True):
                assert snapshot() == during != before
            assert snapshot() == during
        assert snapshot() == before
    mi.patch(mlx_lm=True)
    mi.unpatch()
    assert snapshot() == before


def test_unknown_parts_stay_stock_with_one_warning(monkeypatch):
    def changed_step(self): ...

    monkeypatch.setattr(generate.GenerationBatch, "_step", changed_step)
    monkeypatch.delattr(server, "_format_top_logprobs")
    stock_next, stock_make = generate.GenerationBatch.next, server._make_sampler
    with pytest.warns(RuntimeWarning) as caught, mi.patch(mlx_lm=True):
        assert generate.GenerationBatch._step is changed_step
        assert (generate.GenerationBatch.next, server._make_sampler) == (stock_next, stock_make)
        assert generate.make_sampler is mi.make_sampler
    (warning,) = caught
    assert warning.filename == __file__
    assert "stay stock: batched step (" in str(warning.message)
    assert str(warning.message).endswith("server (missing)")


def test_without_mlx_lm_nothing_is_patched(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    stock = mx.take
    with pytest.raises(ImportError, match="needs mlx-lm"):
        mi.patch(mlx_lm=True)
    assert mx.take is stock
