"""Normal numbers that are a function of a key and a position, on every device and for good.

Users store seeds, so nothing here may change its results. That rules out the generators of NumPy
and torch, which promise no stream across releases or devices.
"""

from __future__ import annotations

import hashlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NUMPY_UP_TO = 2**15  # Words. NumPy's calls are cheaper than torch's, and its large arrays dearer.


def normals(
    key: object, rows: range, width: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Some rows of an endless matrix of standard normals, in float32 or float64.

    Each row takes the next ⌈width / 2⌉ words of a SplitMix64 stream, as twice as many integers of
    32 bits. Box and Muller's transform makes radii of the first half and angles of the second.
    """
    pairs = (width + 1) // 2
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    span = rows.start * pairs, rows.stop * pairs
    xp: Any = np if device.type == "cpu" and len(rows) * pairs <= _NUMPY_UP_TO else torch
    places = np.arange(*span, dtype=np.int64) if xp is np else torch.arange(*span, device=device)
    words = _splitmix64(places, int.from_bytes(digest, "little", signed=True))

    halves = words.view(xp.int32).reshape(len(rows), 2, pairs)
    result = halves.astype(str(dtype).removeprefix("torch.")) if xp is np else halves.to(dtype)
    radius, angle = result[:, 0] + 0.5, result[:, 1] * (math.pi / 2**31)
    xp.abs(radius, out=radius)
    radius *= 2.0**-31
    xp.log(radius, out=radius)
    radius *= -2
    xp.sqrt(radius, out=radius)
    result[:, 0], result[:, 1] = xp.cos(angle), xp.sin(angle)
    result *= radius[:, None]
    return torch.as_tensor(result.reshape(len(rows), 2 * pairs)[:, :width], device=device)


def _splitmix64(x: Any, seed: int) -> Any:
    """Turns places in the stream into its words. torch lacks uint64, so all is two's complement."""
    x *= 0x9E3779B97F4A7C15 - 2**64
    x += seed
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None)):
        shifted = x >> shift
        shifted &= (1 << 64 - shift) - 1
        x ^= shifted
        if factor:
            x *= factor - 2**64
    return x
