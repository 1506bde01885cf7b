"""mi.nn's layers as ordinary MLX modules."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import mlx_indexing as mi

IDS = mx.array([[1, 4, 1], [0, 2, 1]])


def test_embedding_exchanges_weights_with_the_stock_layer(tmp_path):
    stock, ours, path = nn.Embedding(5, 8), mi.nn.Embedding(5, 8), str(tmp_path / "w.safetensors")
    stock.save_weights(path)
    ours.load_weights(path)
    assert mx.array_equal(ours(IDS), stock(IDS)).item()
    x = mx.random.normal((2, 8))
    assert mx.array_equal(ours.as_linear(x), stock.as_linear(x)).item()


def test_embedding_quantizes_like_the_stock_layer():
    stock, ours = nn.Sequential(nn.Embedding(5, 64)), nn.Sequential(mi.nn.Embedding(5, 64))
    ours.update(stock.parameters())
    nn.quantize(stock)
    nn.quantize(ours)
    assert isinstance(ours.layers[0], nn.QuantizedEmbedding)
    assert mx.array_equal(ours(IDS), stock(IDS)).item()


def test_padding_row_starts_at_zero_and_stays_there():
    layer = mi.nn.Embedding(5, 2, padding_idx=-1)
    before = np.array(layer.weight)
    _, gradients = nn.value_and_grad(layer, lambda: layer(IDS).sum())()
    optim.SGD(1.0).update(layer, gradients)
    assert layer.weight[4].tolist() == [0, 0]
    np.testing.assert_allclose(before - layer.weight, [[n, n] for n in (1, 3, 1, 0, 0)], atol=1e-6)


def test_bfloat16_gradient_counts_every_lookup():
    layer = mi.nn.Embedding(2, 1)
    layer.set_dtype(mx.bfloat16)
    _, gradients = nn.value_and_grad(layer, lambda: layer(mx.zeros(4096, mx.int32)).sum())()
    assert gradients["weight"].tolist() == [[4096], [0]]


def test_bad_ids_and_arguments():
    with pytest.raises(IndexError, match="index -1"):
        mi.nn.Embedding(5, 2)(mx.array([-1]))
    assert mi.nn.Embedding(5, 2, mode="fill")(mx.array([5])).tolist() == [[0, 0]]
    with pytest.raises(IndexError, match=r"^\[Embedding\] padding_idx 5"):
        mi.nn.Embedding(5, 2, padding_idx=5)
    with pytest.raises(ValueError, match=r"^\[EmbeddingBag\] .*2-D"):
        mi.nn.EmbeddingBag(5, 2)(IDS[0])


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_embedding_bag_reduces_rows(reduce):
    layer = mi.nn.EmbeddingBag(5, 3, reduce)
    expected = getattr(np.array(layer.weight)[np.array(IDS)], reduce)(1)
    np.testing.assert_allclose(layer(IDS), expected, atol=1e-6)
    np.testing.assert_allclose(layer(IDS.flatten(), mx.array([0, 3, 6])), expected, atol=1e-6)


def test_embedding_bag_trains_saves_and_survives_quantize(tmp_path):
    model, path = nn.Sequential(mi.nn.EmbeddingBag(5, 1)), str(tmp_path / "w.npz")
    layer, weights = model.layers[0], mx.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    before = np.array(layer.weight)
    _, gradients = nn.value_and_grad(model, lambda: layer(IDS, weights=weights).sum())()
    optim.SGD(1.0).update(model, gradients)
    np.testing.assert_allclose((before - layer.weight)[:, 0], [4, 10, 5, 0, 2], atol=1e-5)
    nn.quantize(model)
    model.save_weights(path)
    loaded = nn.Sequential(mi.nn.EmbeddingBag(5, 1)).load_weights(path)
    assert mx.array_equal(loaded(IDS), model(IDS)).item()
