"""Frees the part of a graph that a call's sweeps crossed, as one backward pass would have."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor

from .graph import Edge, Graph
from .internals import release


class Traversal(NamedTuple):
    """A stage went from `outputs` to `inputs`, and says whether that part of the graph stays."""

    outputs: Collection[Tensor]
    inputs: Collection[Tensor]
    retain: bool


def release_crossed(graph: Graph, traversals: list[Traversal]) -> None:
    """Frees the nodes that some stage crossed and that none asked to retain."""
    retained = sum(1 << i for i, stage in enumerate(traversals) if stage.retain)
    ends: dict[Edge, int] = {}
    started = dict.fromkeys(graph.children, 0)
    for i, stage in enumerate(traversals):
        for edge in graph.edges(stage.inputs):
            ends[edge] = ends.get(edge, 0) | 1 << i
        for node, _ in graph.edges(stage.outputs):
            started[node] |= 1 << i
    ending = graph.leading_to(ends)
    for node, children in graph.children.items():
        for _, (child, _) in children:
            started[child] |= started[node]
        crossed = started[node] & ending[node]
        if crossed and not crossed & retained:
            release(node)
