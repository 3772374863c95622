"""Finds the gradient paths that a hand-made chain of pullbacks drops or counts twice.

Give each edge of the autograd graph a weight, and each path the product of its edges' weights. The
chain is right for a key if it carries the same sum over paths as the graph does. Random weights
modulo a prime keep a dropped path from hiding a doubled one; weights of 1 then count the paths.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, cast

from torch import Tensor

from ._autograd.graph import Edge, Graph
from ._errors import PathWarning, warn
from ._keys import describe
from ._steps import Signature, Step

if TYPE_CHECKING:
    from ._pullback import Pullback

PathRole: TypeAlias = Literal["passes", "transforms", "pulls", "accumulates"]

_PRIME = 2**61 - 1


class _Flow(NamedTuple):
    """The paths that a cotangent has come along."""

    total: int
    starts: frozenset[int]
    """The places where it began, as indices into a list of weighted tensors."""
    pullbacks: int


def _merged(flows: Iterable[_Flow]) -> _Flow:
    totals, starts, pullbacks = zip(*flows, strict=True)
    return _Flow(sum(totals), frozenset().union(*starts), max(pullbacks))


def check_paths(
    steps: Sequence[Step], signatures: Sequence[Signature], graph: Graph | None = None
) -> None:
    """Emits a `PathWarning` for each sort of fault."""
    _check_parentheses(steps, signatures)
    pullbacks = [cast("Pullback", step.stage) for step in steps if step.stage._path_role == "pulls"]
    if len(pullbacks) < 2 and not any(stage._via for stage in pullbacks):
        return
    graph = graph or Graph(root for stage in pullbacks for root in stage._graph_roots())
    names = [signature.keys for signature in signatures]
    for stage in pullbacks:
        _check_via(stage, graph)
    weighted = _Counter(graph, at_random=True).compare(steps, signatures)
    wrong = [key for key, (ours, true) in weighted.items() if (ours - true) % _PRIME]
    if not wrong:
        return
    counts = _Counter(graph, at_random=False).compare(steps, signatures)
    dropped = [key for key in wrong if counts[key][0] <= counts[key][1]]
    doubled = [key for key in wrong if counts[key][0] >= counts[key][1]]
    if dropped:
        warn(
            f"This chain of pullbacks drops a gradient path to {describe(dropped, *names)}: some "
            "of the graph goes around the tensors where the stages meet. Add the bypassing tensor "
            "to those, or use one Grad or Jac, with via= for other pullbacks.",
            PathWarning,
        )
    if doubled:
        warn(
            f"This chain of pullbacks counts a gradient path to {describe(doubled, *names)} twice: "
            "one of the tensors where the stages meet is computed from another, or two branches "
            "cover the same path. Leave one out, or use one Grad or Jac, with via= for other "
            "pullbacks.",
            PathWarning,
        )


class _Counter:
    def __init__(self, graph: Graph, at_random: bool) -> None:
        self._graph, self._at_random = graph, at_random
        self._random = random.Random(0)
        self._nodes = list(graph.children)
        self._position = {node: index for index, node in enumerate(self._nodes)}
        self._children = [
            [(self._weight(), edge) for _, edge in children] for children in graph.children.values()
        ]
        self._starts: list[tuple[Tensor, int]] = []

    def _weight(self) -> int:
        return self._random.getrandbits(60) + 1 if self._at_random else 1

    def compare(
        self, steps: Sequence[Step], signatures: Sequence[Signature]
    ) -> dict[Tensor, tuple[int, int]]:
        """For each final key that passed two pullbacks: the chain's sum, and the graph's."""
        flows: list[dict[Tensor, _Flow]] = [{} for _ in signatures]
        ends = []
        for index, (stage, sources) in enumerate(steps):
            given = [flows[source] for source in sources]
            if stage._path_role == "pulls":
                flows[index] = self._pulled(cast("Pullback", stage), given[0])
            elif stage._path_role == "accumulates":
                ends += given
            else:
                flows[index] = _gathered(given, signatures[index].keys)
        ends.append(flows[len(steps) - 1])

        result, true = {}, {}
        for key, flow in _gathered(ends, {key: None for end in ends for key in end}).items():
            if flow.pullbacks > 1:
                if flow.starts not in true:
                    origins = dict(self._starts[start] for start in flow.starts)
                    true[flow.starts] = self._push(origins, len(self._nodes))
                result[key] = flow.total, true[flow.starts].get(self._graph.edge(key), 0)
        return result

    def _pulled(self, stage: Pullback, given: Mapping[Tensor, _Flow]) -> dict[Tensor, _Flow]:
        flows = {key: given.get(key) or self._start(key) for key in stage._output_keys()}
        inputs = stage._input_keys()
        edges = self._graph.edges(inputs)
        if not flows or not edges:
            return {}
        limit = max(self._position[node] for node, _ in edges)
        totals = {key: flow.total for key, flow in flows.items()}
        arrived = self._push(totals, limit, edges if stage._stops_at_inputs else {})
        _, starts, pullbacks = _merged(flows.values())
        return {key: _Flow(arrived.get(e, 0), starts, pullbacks + 1) for e, key in edges.items()}

    def _start(self, key: Tensor) -> _Flow:
        index = next((i for i, (start, _) in enumerate(self._starts) if start is key), None)
        if index is None:
            index = len(self._starts)
            self._starts.append((key, self._weight()))
        return _Flow(self._starts[index][1], frozenset([index]), 0)

    def _push(
        self, totals: Mapping[Tensor, int], limit: int, stops: Mapping[Edge, Tensor] | None = None
    ) -> dict[Edge | None, int]:
        """The sum over the paths to each edge, through the nodes before position `limit`."""
        arrived: dict[Edge | None, int] = Counter()
        waiting = [0] * len(self._nodes)

        def arrive(edge: Edge, total: int) -> None:
            arrived[edge] += total
            if not stops or edge not in stops:  # A node's outputs are told apart by their weights.
                waiting[self._position[edge[0]]] += total * (edge[1] * self._at_random + 1)

        for edge, key in self._graph.edges(totals).items():
            arrive(edge, totals[key])
        for position in range(limit):
            if total := waiting[position] % _PRIME if self._at_random else waiting[position]:
                waiting[position] = 0
                for weight, edge in self._children[position]:
                    arrive(edge, total * weight)
        return arrived


def _gathered(
    given: Sequence[Mapping[Tensor, _Flow]], keys: Iterable[Tensor]
) -> dict[Tensor, _Flow]:
    found = {key: [flows[key] for flows in given if key in flows] for key in keys}
    return {key: _merged(flows) for key, flows in found.items() if flows}


def _check_via(stage: Pullback, graph: Graph) -> None:
    inputs = stage._input_keys()
    for pullback in stage._via:
        exits = graph.edges(pullback._input_keys())
        inside = graph.reach(graph.behind(graph.edges(pullback._output_keys())), exits)
        lost = [key for e, key in graph.edges(inputs).items() if e in inside and e not in exits]
        if lost:
            warn(
                f"via= drops a gradient path to {describe(lost, inputs)}: the outputs of "
                f"{pullback._caption()} depend on it other than through that pullback's inputs. "
                "Add it to those, or detach it.",
                PathWarning,
            )


def _check_parentheses(steps: Sequence[Step], signatures: Sequence[Signature]) -> None:
    """`Accumulate() << a | b` means `(Accumulate() << a) | b`."""
    final = signatures[len(steps) - 1].keys
    if not final:
        return
    sinks = [step for step in steps if step.stage._path_role == "accumulates"]
    written = {key for sink in sinks for key in signatures[sink.sources[0]].keys}
    for stage, sources in steps if sinks else ():
        if stage._caption() == "|" and steps[sources[0]].stage._path_role == "accumulates":
            given = (key for source in sources[1:] for key in signatures[source].keys)
            left = [k for k in given if k in final and k.is_leaf and k not in written]
            if left:
                warn(
                    f"{describe(left, final)} never reaches Accumulate, because << binds tighter "
                    "than |: add parentheses, as in Accumulate() << (a | b).",
                    PathWarning,
                )
