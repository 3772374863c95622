"""Checks on the values of options."""

import math
from numbers import Integral, Real
from typing import Any

from torch import Tensor


def require_count(value: Any, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or int(value) < least:
        raise ValueError(f"{what} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def require_temperature(value: Any) -> float:
    if isinstance(value, Tensor):
        raise TypeError("temperature must be a number, not a tensor: pass float(temperature).")
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(
            f"temperature must be a positive number, not {value!r}. For exactly discrete samples, "
            "use GumbelSoftmax(hard=True) or an estimator that does not relax them."
        )
    return float(value)
