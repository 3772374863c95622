"""torch's global generators: the CPU's, and those of the GPUs that are in use."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds them, and puts them back afterwards."""
    with torch.random.fork_rng(gpus := _gpus()):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed_all(seed)
        yield


def generator_states() -> list[bytes]:
    """Changes with every draw."""
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus())]
    return [state.numpy().tobytes() for state in states]


def _gpus() -> list[int]:
    return list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
