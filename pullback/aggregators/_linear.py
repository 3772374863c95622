"""Aggregators whose weights ignore the rows."""

import torch
from torch import Tensor

from ._base import CountAggregator
from ._options import Vector, check_length, per_row


class Mean(CountAggregator):
    """``Σᵢ gᵢ / m``: the gradient of the mean loss."""

    def _weigh(self, rows: int, device: torch.device) -> Tensor:
        return torch.full((rows,), 1 / rows, dtype=torch.float64, device=device)


class Sum(CountAggregator):
    """``Σᵢ gᵢ``: the gradient of the summed loss."""

    def _weigh(self, rows: int, device: torch.device) -> Tensor:
        return torch.ones(rows, dtype=torch.float64, device=device)


class Constant(CountAggregator):
    """``Σᵢ wᵢ gᵢ`` for the given ``weights``, in which it is differentiable."""

    def __init__(self, *, weights: Vector) -> None:
        self._weights = per_row("weights", weights, signed=True)

    def _weigh(self, rows: int, device: torch.device) -> Tensor:
        check_length("weights", self._weights, rows)
        return self._weights.to(device, torch.float64, copy=True)


class Random(CountAggregator):
    """``Σᵢ softmax(z)ᵢ gᵢ`` with ``z`` standard normal, drawn anew at each call.

    Lin et al., "Reasonable Effectiveness of Random Weighting", 2022.
    """

    def _weigh(self, rows: int, device: torch.device) -> Tensor:
        return torch.randn(rows, dtype=torch.float64, device=device).softmax(0)
