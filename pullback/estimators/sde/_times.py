"""The times that a solve reports, and the fixed grid between them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MOST_STEPS = 10_000_000

State = tuple[Tensor, ...]
"""y, and whatever else a method carries from step to step."""


def as_number(name: str, value: Any, above: float = -math.inf) -> float:
    """`value` as a finite float."""
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"{name} requires grad, and would get no gradient: detach it.")
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.") from None
    if not above < number < math.inf:
        bound = f" and above {above}" if above > -math.inf else ""
        raise ValueError(f"{name} must be finite{bound}, not {number}.")
    return number


class Times:
    """The output times, and the grid of step `dt` from the first of them."""

    def __init__(self, ts: Tensor | Sequence[float], dt: float | Tensor) -> None:
        if isinstance(ts, Tensor) and ts.requires_grad:
            raise ValueError("ts requires grad, and would get no gradient: detach it.")
        self.dt = as_number("dt", dt, above=0)
        if isinstance(ts, list | tuple) and any(isinstance(t, Tensor) for t in ts):
            ts = [as_number(f"ts[{i}]", t) for i, t in enumerate(ts)]
        given = ts if isinstance(ts, Tensor) else np.asarray(ts)
        if given.ndim != 1 or not len(given):
            raise ValueError(f"ts must be a non-empty 1-D sequence, not shape {list(given.shape)}.")
        self.outputs = [as_number(f"ts[{i}]", t) for i, t in enumerate(given.tolist())]
        gaps = np.diff(self.outputs)
        self.sign = -1 if len(gaps) and gaps[0] < 0 else 1
        if len(wrong := np.flatnonzero(self.sign * gaps <= 0)):
            i = wrong[0]
            fault = "repeats" if gaps[i] == 0 else "turns back from"
            raise ValueError(
                f"ts must strictly increase or strictly decrease, but ts[{i + 1}] {fault} ts[{i}] "
                f"= {self.outputs[i]}. Sort them and drop repeats; float64 keeps close times apart."
            )
        span = abs(self.outputs[-1] - self.outputs[0])
        if span / self.dt > MOST_STEPS:
            raise ValueError(
                f"A span of {span:g} at dt={self.dt:g} takes {span / self.dt:.3g} steps, and the "
                f"limit is {MOST_STEPS:,}: use a larger dt, or solve in parts."
            )
        if self.dt < 64 * math.ulp(max(map(abs, self.outputs))):
            raise ValueError(
                f"dt={self.dt:g} is lost in rounding at times near {self.outputs[0]:g}: shift the "
                "times towards 0."
            )
        single = str(given.dtype).endswith(("float32", "float16"))
        self.rounding = 2 * torch.finfo(torch.float32 if single else torch.float64).eps
        """The relative error that the times may have: float32's 0.1 is meant to be on the grid."""

    def slack(self, t: float, step: float) -> float:
        """How close to `t` a point of the grid must be to count as `t`."""
        return min(self.rounding * (abs(t) + abs(self.outputs[0])), 0.01 * step)

    def between(self, start: float, end: float) -> NDArray[np.float64]:
        """The points of the grid after `start` and before `end`, and then `end`."""
        origin, dt = self.outputs[0], self.dt
        first = math.floor((abs(start - origin) + self.slack(start, dt)) / dt) + 1
        stop = math.ceil((abs(end - origin) - self.slack(end, dt)) / dt)
        inner = origin + self.sign * dt * np.arange(first, stop)
        inside = (self.sign * (inner - start) > 0) & (self.sign * (end - inner) > 0)
        return np.append(inner[inside], end)
