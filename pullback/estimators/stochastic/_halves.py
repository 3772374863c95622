"""Tells every pair of n things apart in about 2 log₂ n trials."""

from collections.abc import Iterator

from torch import Tensor


def halves(numbers: Tensor) -> Iterator[Tensor]:
    """Masks such that, for any two numbers, one mask holds the first and not the second."""
    for bit in range((numbers.numel() - 1).bit_length()):
        half = (numbers >> bit) % 2 == 1
        yield from (half, ~half)
