"""The per-sample rows of all ranks, of which each rank keeps only its own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._precision import working
from .._base import Transform
from .._keys import KeySet
from .._ordered_set import OrderedSet
from .._rows.assembled import Assembled, Part, Place, assemble
from .._rows.base import Dense, Rows, times_rows
from .._rows.tokens import TokenSum
from .._values import Jacobians
from .agreement import meet, shares
from .ranks import Group, Ranks, Spec, spec_of


class Gather(Transform):
    """Joins the ranks' rows of `losses`: by loss, then by rank. A scalar loss is one mean row.

    A weighted sum of the result holds only this rank's terms, so `AllReduce` must follow it. That
    also leaves all ranks with the same bits, whatever their kernels round to.
    """

    takes = gives = Jacobians
    _path_role = "transforms"

    def __init__(self, group: Group, losses: KeySet, keys: KeySet, weights: Tensor) -> None:
        self._group, self._losses, self._keys, self._weights = group, losses, keys, weights

    def check_keys(self, keys: Iterable[Tensor]) -> KeySet:
        return OrderedSet(self._keys)  # A rank whose batch is empty is given none.

    def _graph_roots(self) -> KeySet:
        return self._losses

    def apply(self, values: Jacobians) -> Jacobians:
        ranks = Ranks(self._group)
        parts = [_parts(values._entries.get(key)) for key in self._keys]
        labels = [[_label(part) for part in listed] for listed in parts]
        scalars = [not loss.ndim for loss in self._losses]
        own = [loss.numel() for loss in self._losses], self._weights.tolist(), labels
        sizes, weights, all_labels = zip(*meet(ranks, list(self._keys), own, scalars), strict=True)

        numbering = _number_rows(scalars, sizes, shares(weights).tolist())
        entries: dict[Tensor, Rows | None] = {
            key: _Gathered(key, ranks, numbering, own, labelled) if any(labelled) else None
            for key, own, *labelled in zip(self._keys, parts, *all_labels, strict=True)
        }
        return Jacobians._of(entries, numbering.total)


class _Numbering(NamedTuple):
    """For each rank and each of its rows: the joint row, and the factor that it enters with."""

    total: int
    rows: list[list[int]]
    factors: list[list[float]]


def _number_rows(
    scalars: Sequence[bool], sizes: Sequence[Sequence[int]], portions: Sequence[Sequence[float]]
) -> _Numbering:
    rows: list[list[int]] = [[] for _ in sizes]
    factors: list[list[float]] = [[] for _ in sizes]
    count = 0
    for loss, (scalar, *by_rank) in enumerate(zip(scalars, *sizes, strict=True)):
        for rank, size in enumerate(by_rank):
            rows[rank] += range(count, count + size)
            factors[rank] += [portions[rank][loss] if scalar else 1.0] * size
            count += 0 if scalar else size
        count += scalar
    return _Numbering(count, rows, factors)


class _Label(NamedTuple):
    """How to rebuild a part from the tensors that travel."""

    rows: list[int]
    place: Place | None
    kind: Callable[..., Rows]
    options: tuple[object, ...]
    specs: tuple[Spec, ...]


def _parts(rows: Rows | None) -> Sequence[Part]:
    if isinstance(rows, Assembled):
        return rows.parts
    return [Part([*range(rows.count)], rows)] if rows else []


def _label(part: Part) -> _Label:
    """Factors travel if they are smaller than the rows."""
    rows, term, place = part
    shape = term.count, *term.shape
    if isinstance(term, TokenSum):
        if sum(source.numel() for source in term.sources) < math.prod(shape):
            return _Label(rows, place, *term.recipe(), tuple(map(spec_of, term.sources)))
        dtype = working(term.sources[-1].dtype)
    else:
        dtype = term.dense().dtype
    return _Label(rows, place, Dense, (), ((shape, dtype),))


class _Gathered(Rows):
    """One key's rows. They are fetched when they are read, and not kept."""

    def __init__(
        self,
        key: Tensor,
        ranks: Ranks,
        numbering: _Numbering,
        own: Sequence[Part],
        labels: Sequence[Sequence[_Label]],
    ) -> None:
        super().__init__(numbering.total, key.shape, key.device)
        self._key, self._ranks, self._numbering = key, ranks, numbering
        self._own, self._labels = own, labels

    def dense(self) -> Tensor:
        return self._fetch().dense()

    def gramian(self) -> Tensor:
        return self._fetch().gramian()

    def combine(self, weights: Tensor) -> Tensor:
        rank = self._ranks.own
        rows, factors = self._numbering.rows[rank], self._numbering.factors[rank]
        parts = [part for part in self._own if any(factors[row] for row in part.rows)]
        own = assemble(self._key, len(rows), parts)
        if own is None:
            return torch.zeros_like(self._key)
        return own.combine(weights[rows] * weights.new_tensor(factors) * self._ranks.size)

    def _fetch(self) -> Rows:
        sent: list[Tensor] = []
        for (_, term, _), label in zip(self._own, self._labels[self._ranks.own], strict=True):
            factored = isinstance(term, TokenSum) and label.kind is not Dense
            sent += term.sources if factored else [term.dense()]  # type: ignore[attr-defined]
        specs = [[spec for label in labels for spec in label.specs] for labels in self._labels]
        received = self._ranks.gather(sent, specs, self.device)

        parts = []
        alike: dict[object, list[tuple[_Label, list[Tensor]]]] = {}
        for labels, tensors, rows, factors in zip(
            self._labels, map(iter, received), *self._numbering[1:], strict=True
        ):
            for position, label in enumerate(labels):
                sources = list(itertools.islice(tensors, len(label.specs)))
                scale = [factors[row] for row in label.rows]
                label = label._replace(rows=[rows[row] for row in label.rows])
                if all(factor == 1 for factor in scale) and (shape := _sample_shape(label)):
                    alike.setdefault((position, *label[1:4], shape), []).append((label, sources))
                elif any(scale):
                    parts.append(_scaled(label, sources, scale))
        parts += map(_side_by_side, alike.values())
        return assemble(self._key, self.count, parts) or Dense(
            self._key.new_zeros(self.count, *self.shape)
        )


def _sample_shape(label: _Label) -> object:
    """What one sample's share of the tensors looks like, if the rows are one per sample."""
    if label.kind is Dense:
        return tuple((shape[1:], dtype) for shape, dtype in label.specs)
    if any(shape[0] > 1 for shape, _ in label.specs):
        return None
    return tuple((shape[2:], dtype) for shape, dtype in label.specs)


def _side_by_side(pieces: Sequence[tuple[_Label, list[Tensor]]]) -> Part:
    """The same layer's samples from several ranks, as one batch."""
    labels, sources = zip(*pieces, strict=True)
    _, place, kind, options, _ = labels[0]
    joined = (torch.cat(same, dim=int(kind is not Dense)) for same in zip(*sources, strict=True))
    return Part([row for label in labels for row in label.rows], kind(*joined, *options), place)


def _scaled(label: _Label, sources: Sequence[Tensor], scale: Sequence[float]) -> Part:
    term = label.kind(*sources, *label.options)
    if any(factor != 1 for factor in scale):
        factors = torch.tensor(scale, dtype=torch.float64, device=term.device)
        term = Dense(times_rows(factors, term.dense()))
    return Part(label.rows, term, label.place)
