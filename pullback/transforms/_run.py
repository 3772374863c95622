"""The effects of a call, held back until the outermost one has succeeded."""

from __future__ import annotations

from collections.abc import Collection
from contextvars import ContextVar

from torch import Tensor

from .._precision import without_autocast
from ._autograd.accumulate import sparse_tables
from ._autograd.freeing import Traversal, release_crossed
from ._autograd.graph import Graph
from ._distributed.wrappers import accumulate_under_ddp

_current: ContextVar[Run | None] = ContextVar("pullback_run", default=None)


class Run:
    """One call of a transform. A call made inside another passes its effects up."""

    def __init__(self, outer: Run | None, create_graph: bool) -> None:
        self.create_graph: bool = create_graph or (outer is not None and outer.create_graph)
        self.gradients: list[tuple[Tensor, Tensor]] = []
        self.traversals: list[Traversal] = []
        self.captured: set[Tensor] = outer.captured if outer else set()
        """The non-leaf keys whose tensor hooks have already run."""
        self.is_sparse: dict[Tensor, bool] = outer.is_sparse if outer else {}
        """For each key that the ranks have joined, the layout that they have agreed on."""
        self._graph: Graph | None = outer._graph if outer else None

    def graph(self, roots: Collection[Tensor]) -> Graph:
        """A graph that holds all that is behind `roots`."""
        if self._graph is None or not self._graph.covers(roots):
            self._graph = Graph(roots)
        return self._graph

    def local_layouts(self) -> dict[Tensor, bool]:
        """Whether autograd would give a sparse gradient, for each leaf that this call has seen."""
        graph = self.graph([])
        return dict.fromkeys(graph.leaves, False) | dict.fromkeys(sparse_tables(graph), True)

    def _commit(self) -> None:
        if not self.gradients and not self.traversals:
            return
        graph = self.graph([root for stage in self.traversals for root in stage.outputs])
        totals = _totals(self.gradients)
        for key, sparse in (dict.fromkeys(sparse_tables(graph), True) | self.is_sparse).items():
            if sparse and key in totals:
                totals[key] = totals[key].to_sparse(1)
        accumulate_under_ddp(totals, self.create_graph, graph, joined=self.is_sparse)
        release_crossed(graph, self.traversals)


class running:
    """Opens a call. Nothing that it records takes effect if it raises."""

    def __init__(self, create_graph: bool = False) -> None:
        self._outer = _current.get()
        self._run = Run(self._outer, create_graph)

    def __enter__(self) -> Run:
        self._autocast = without_autocast()
        self._autocast.__enter__()
        self._token = _current.set(self._run)
        return self._run

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        outer, run = self._outer, self._run
        _current.reset(self._token)
        self._autocast.__exit__(None, None, None)
        if error is None and outer is None:
            run._commit()
        elif error is None and outer is not None:
            outer.gradients += run.gradients
            outer.traversals += run.traversals
            outer.create_graph |= run.create_graph
            outer._graph = outer._graph or run._graph
            run.gradients = []


def _totals(gradients: list[tuple[Tensor, Tensor]]) -> dict[Tensor, Tensor]:
    totals: dict[Tensor, Tensor] = {}
    for key, gradient in gradients:
        gradient = gradient.to(key.device, key.dtype)
        totals[key] = totals[key] + gradient if key in totals else gradient
    gradients.clear()
    return totals
