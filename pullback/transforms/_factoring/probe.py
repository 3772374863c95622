"""Checks that each entry of a cotangent comes from one sample, and finds out which.

One pass sends all the samples' cotangents back together. A second sends sample b's times a code
`r[b]`. An entry that belongs to sample b alone comes back multiplied by exactly `r[b]`, because
the codes are signed powers of two. No two samples have the same code in every pass.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from ..._precision import working
from .._autograd.graph import Edge
from .._autograd.internals import output_spec
from .._autograd.sweep import sweep
from .layout import Layout, possible_layouts
from .plan import Plan

# The first two differ in size, or a hook that clips a norm would pass with a batch of two.
_WIDE_CODES = [1.0, *(sign * 2.0**power for power in range(1, 64) for sign in (-1, 1)), -1.0]
_NARROW_CODES = [1.0, -1.0, 0.0]  # These cannot overflow, even in float16.
_COSTLY = 2**16  # From this many entries, ruling out a layout in full takes long.


class Observation:
    """The cotangents at one edge, a tensor per sweep, and the layout that all of them fit."""

    def __init__(self, edge: Edge, samples: int) -> None:
        self.cotangents: list[Tensor | None] = []
        self._layouts = possible_layouts(output_spec(*edge)[0], samples)
        self.layout: Layout | None = next(self._layouts, None)
        self.overflowed = False
        self._settled: Layout | None = None

    def stacked(self) -> Tensor | None:
        """`[sweeps, *shape]`, or None if no sweep arrived."""
        some = next((g for g in self.cotangents if g is not None), None)
        if some is None or len(self.cotangents) == 1:
            return None if some is None else some.unsqueeze(0)
        return torch.stack([torch.zeros_like(some) if g is None else g for g in self.cotangents])

    def compare(self, coded: Tensor | None, codes: Tensor) -> None:
        """Checks the latest sweep against its repetition with `codes`."""
        plain = self.cotangents[-1]
        if (plain is None and coded is None) or self.layout is None:
            return
        if plain is None or coded is None:
            self.layout = None
            return
        if self._settled is None and plain.numel() >= _COSTLY:
            self._try_likeliest_first(plain, coded, codes)
        while self.layout and not _scaled_by(plain, coded, codes, self.layout):
            if (plain.isfinite() & ~coded.isfinite()).any():
                self.overflowed = True
            # Another layout would have to fit the earlier passes too.
            self.layout = None if self._settled else next(self._layouts, None)
        if self._settled is None and _any_nonzero(plain):
            self._settled = self.layout

    def _try_likeliest_first(self, plain: Tensor, coded: Tensor, codes: Tensor) -> None:
        """Moves a layout that fits one line of entries to the front."""
        assert self.layout
        layouts = [self.layout, *self._layouts]
        for layout in layouts:
            line = tuple(slice(None) if i == layout.axis else 0 for i in range(plain.ndim))
            factors = layout.spread(codes.to(plain.device, plain.dtype), plain.ndim).flatten()
            if torch.equal(plain[line] * factors, coded[line]):
                self.layout = layout
                break
        self._layouts = iter([layout for layout in layouts if layout is not self.layout])


def _any_nonzero(tensor: Tensor) -> bool:
    return bool(tensor.numel() and (tensor[(0,) * (tensor.ndim - 1)].any() or tensor.any()))


def _scaled_by(plain: Tensor, coded: Tensor, codes: Tensor, layout: Layout) -> bool:
    if not plain.numel():
        return True
    factors = layout.spread(codes.to(plain.device, plain.dtype), plain.ndim)
    error = torch.addcmul(coded, plain, factors, value=-1)
    if not error.is_complex() and error.amax() == 0 == error.amin():
        return True
    # Kernels that add in no fixed order, and values that underflow, are not exact.
    error = error.abs().nan_to_num(torch.inf, torch.inf).masked_fill(~plain.isfinite(), 0)
    worst, largest = (
        layout.split(x.unsqueeze(0)).reshape(layout.samples, -1).amax(1).double()
        for x in (error, plain.abs().nan_to_num(0, 0))
    )
    single = torch.finfo(working(plain.dtype))
    tolerance = max(32 * single.eps, 2 * torch.finfo(plain.dtype).eps)
    allowed = (tolerance * largest + 128 * single.tiny) * codes.to(plain.device).abs().clamp(min=1)
    return bool((worst <= allowed).all())


def observe(
    plan: Plan,
    root: Tensor,
    cotangents: Sequence[Tensor],
    batch_dim: int,
    edges: Sequence[Edge],
    check: bool,
) -> dict[Edge, Observation]:
    """Sweeps each of the root's `cotangents` back to `edges`. A layout of None marks a failure."""
    half = any(output_spec(*edge)[1] == torch.float16 for edge in (*plan.roots, *edges))
    at_root = Layout(batch_dim, 1, plan.samples, 1)
    last = _last_edges(plan, edges) if check else []
    for alphabet in [_NARROW_CODES] if half else [_WIDE_CODES, _NARROW_CODES]:
        seen = {edge: Observation(edge, plan.samples) for edge in edges}
        for cotangent in cotangents:
            for edge, found in zip(edges, sweep({root: cotangent}, edges), strict=True):
                seen[edge].cotangents.append(found)
            for codes in _codes(plan.samples, alphabet) if check else ():
                factors = at_root.spread(codes.to(root.device, cotangent.dtype), root.ndim)
                _repeat(root, cotangent * factors, codes, seen, last)
        if not any(found.overflowed for found in seen.values()):
            break
    return seen


def _codes(samples: int, alphabet: list[float]) -> Iterator[Tensor]:
    """One pass for each digit of a sample's number."""
    base, place = len(alphabet), 1
    while place < samples:
        digits = [alphabet[sample // place % base] for sample in range(samples)]
        yield torch.tensor(digits, dtype=torch.float64)
        place *= base


def _last_edges(plan: Plan, edges: Sequence[Edge]) -> list[Edge]:
    """Those of `edges` that have no other behind them."""
    behind = plan.graph.leading_to(dict.fromkeys(edges, 1))
    return [edge for edge in edges if not behind[edge[0]]]


def _repeat(
    root: Tensor,
    coded: Tensor,
    codes: Tensor,
    seen: dict[Edge, Observation],
    last: Collection[Edge],
) -> None:
    """Compares each cotangent as it passes, so that the second set is never held whole."""

    def compare(edge: Edge, cotangents: tuple[Tensor | None, ...]) -> None:
        seen[edge].compare(cotangents[edge[1]], codes)

    with ExitStack() as hooks:
        for edge in seen.keys() - set(last):
            hooks.enter_context(edge[0].register_prehook(partial(compare, edge)))
        for edge, found in zip(last, sweep({root: coded}, list(last)), strict=True):
            seen[edge].compare(found, codes)
