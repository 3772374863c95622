"""Random numbers that are the same on all ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from .._values import Values

_inside = ContextVar("pullback_seeded", default=False)


def is_shared(values: Values) -> bool:
    """Whether the ranks have joined `values`, or those of the stage that is now running."""
    return values._seeds is not None or _inside.get()


@contextmanager
def seeded_alike(values: Values) -> Iterator[None]:
    """If the ranks have joined `values`, lends torch's generators a seed that they share."""
    if values._seeds is None:
        yield
        return
    seed, token = next(values._seeds), _inside.set(True)
    gpus = list({key.device.index for key in values if key.is_cuda})
    try:
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            for index in gpus:
                torch.cuda.default_generators[index].manual_seed(seed)
            yield
    finally:
        _inside.reset(token)
