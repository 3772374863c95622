"""Checks on the values of options."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

Vector = Tensor | Sequence[float]


class FixedOptions:
    """Refuses to assign an option, which torchjd allows and which here would change nothing."""

    def __setattr__(self, name: str, value: Any) -> None:
        if (
            name[0] != "_"
            and name not in ("training", "weighting")
            and not hasattr(type(self), name)
        ):
            raise AttributeError(
                f"Cannot set {name}, as an aggregator's options are fixed: call get again, or "
                "change the tensor that it was given in place."
            )
        super().__setattr__(name, value)


def number(name: str, value: float, *, positive: bool = False, below: float = math.inf) -> float:
    """Return ``value`` as a float in ``[0, below)``, or ``(0, below)`` if ``positive``."""
    if not isinstance(value, Real) or not 0 <= value < below or (positive and value == 0):
        interval = f"{'(' if positive else '['}0, {below})"
        raise ValueError(f"{name} must be a number in {interval}, not {value!r}.")
    return float(value)


def per_row(name: str, value: Vector, *, signed: bool = False) -> Tensor:
    """Return ``value`` as a finite vector. A tensor is kept, so later changes to it count."""
    wanted = f"{name} must hold one finite{'' if signed else ', non-negative'} number per row"
    try:
        vector = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{wanted}, as a list or a tensor, not {value!r}.") from None
    if vector.ndim != 1:
        raise ValueError(f"{wanted}, but has shape {list(vector.shape)}: flatten it.")
    if not vector.isfinite().all() or not (signed or (vector >= 0).all()):
        raise ValueError(f"{wanted}, but ranges from {vector.min():g} to {vector.max():g}.")
    return vector


def check_length(name: str, vector: Tensor, rows: int) -> None:
    if len(vector) != rows:
        raise ValueError(
            f"{name} has {len(vector)} entries but there are {rows} rows: give one per objective."
        )
