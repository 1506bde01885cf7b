"""Trains a graph attention network to find the communities of a generated graph."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
from comparison import compare, positive

import mlx_indexing as mi

CLASSES, FEATURES, HEADS, HEAD_DIMS = 4, 16, 4, 8


@dataclass
class Graph:
    """Edges come in any order. Those into node i are order[offsets[i]:offsets[i + 1]]."""

    features: mx.array
    labels: mx.array
    source: mx.array
    target: mx.array
    order: mx.array
    offsets: mx.array


def make_graph(nodes: int, degree: int) -> Graph:
    """Features say little about a node's class, but four in five neighbours share it."""
    labels = mx.arange(nodes) % CLASSES
    features = mx.random.normal((nodes, FEATURES)) + mx.eye(CLASSES, FEATURES)[labels]
    source, target = mx.random.randint(0, nodes, (2, nodes * degree))
    same_class = (source - source % CLASSES + target % CLASSES) % nodes
    source = mx.where(mx.random.bernoulli(0.8, source.shape), same_class, source)
    graph = Graph(features, labels, source, target, *mi.group_by(target, nodes))
    mi.eval(vars(graph))
    return graph


def scores_of(graph: Graph, sent: mx.array, received: mx.array) -> mx.array:
    scores = mi.take(sent, graph.source, 0) + mi.take(received, graph.target, 0)
    activated: mx.array = nn.leaky_relu(scores, 0.2)
    return activated


def attend(graph: Graph, values: mx.array, sent: mx.array, received: mx.array) -> mx.array:
    """Each node's attention-weighted sum of its neighbours' values, for each head."""
    weights = mi.group_softmax(scores_of(graph, sent, received), graph.target, len(values))
    # A weighted embedding bag is a sparse matrix product, with no message stored for each edge.
    source, weights = mi.take(graph.source, graph.order), mi.take(weights, graph.order, 0)
    return mi.embedding_bag(values, source, graph.offsets, weights=weights)


def attend_stock(graph: Graph, values: mx.array, sent: mx.array, received: mx.array) -> mx.array:
    scores = nn.leaky_relu(sent[graph.source] + received[graph.target], 0.2)
    peak = mx.full(sent.shape, -mx.inf).at[graph.target].maximum(mx.stop_gradient(scores))
    weights = mx.exp(scores - peak[graph.target])
    weights = weights / mx.zeros_like(sent).at[graph.target].add(weights)[graph.target]
    return mx.zeros_like(values).at[graph.target].add(weights[..., None] * values[graph.source])


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        width = HEADS * HEAD_DIMS
        self.projections = [nn.Linear(FEATURES, width), nn.Linear(width, width)]
        self.scorers = [nn.Linear(width, 2 * HEADS) for _ in self.projections]
        self.classifier = nn.Linear(width, CLASSES)

    def __call__(self, graph: Graph, attention: Callable[..., mx.array]) -> mx.array:
        x = graph.features
        for project, score in zip(self.projections, self.scorers, strict=True):
            x = project(x)
            x = attention(graph, x.reshape(-1, HEADS, HEAD_DIMS), *score(x).split(2, axis=1))
            x = nn.relu(x.flatten(1))
        logits: mx.array = self.classifier(x)
        return logits


def most_attended(graph: Graph, model: Network) -> mx.array:
    """The neighbour to which each node's first head gives the most weight, or -1 for none."""
    sent, received = model.scorers[0](model.projections[0](graph.features)).split(2, axis=1)
    scores = scores_of(graph, sent, received)[:, 0]
    _, edges = mi.group_reduce(scores, graph.target, len(sent), "max", return_indices=True)
    return mi.take(graph.source, edges, mode="fill", fill_value=-1, wrap_negative=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=positive, default=4000)
    parser.add_argument("--degree", type=positive, default=32, help="mean edges into a node")
    parser.add_argument("--steps", type=positive, default=30)
    args = parser.parse_args()

    mx.random.seed(0)
    graph, model = make_graph(args.nodes, args.degree), Network()
    half = (args.nodes + 1) // 2

    def loss(attention: Callable[..., mx.array]) -> mx.array:
        return nn.losses.cross_entropy(model(graph, attention), graph.labels)[:half].mean()

    compare(model, lambda: loss(attend), lambda: loss(attend_stock), args.steps)
    correct = mx.equal(model(graph, attend).argmax(-1), graph.labels)
    print(f"Accuracy on nodes whose labels were held out: {float(correct[half:].mean()):.1%}")
    print(f"The first nodes attend most to {most_attended(graph, model)[:5].tolist()}")


if __name__ == "__main__":
    main()
