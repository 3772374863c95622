"""What the ranks settle before any cotangent travels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from .._errors import RequirementError, warn
from .._keys import describe
from .._run import running
from .ranks import Ranks, spec_of

Weight: TypeAlias = float | Tensor | Sequence[float | Tensor]
Letter = TypeVar("Letter")


def as_weights(weight: Weight, what: str) -> Tensor:
    """A number or a vector of them, as float64 on the CPU."""
    try:
        weights = torch.as_tensor(weight, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        weights = torch.tensor(-1.0)
    if weights.ndim > 1 or not (weights.isfinite() & (weights >= 0)).all():
        raise ValueError(f"{what} must be one or more numbers that are not negative: {weight!r}.")
    return weights


def shares(weights: Sequence[Sequence[float]]) -> Tensor:
    """`[ranks, rows]` weights over their sum along the ranks. A row without weight gets zeros."""
    table = torch.tensor(weights, dtype=torch.float64, device="cpu")
    return (table / table.sum(0)).nan_to_num(0)


def meet(
    ranks: Ranks, keys: Sequence[Tensor], letter: Letter, agreed: object
) -> tuple[Iterator[int], list[Letter]]:
    """Seeds that the ranks share, and the letter of each. They must hold the same `agreed`.

    They must also hold the same keys, and they settle on which gradients are sparse.
    """
    with running() as run:
        if run.create_graph:
            raise RuntimeError(
                "Values that cross processes are not differentiable: leave out create_graph=True, "
                "and detach the pipeline's input."
            )
        seed = int(torch.randint(2**31, (), device="cpu"))
        layouts = run.local_layouts()
        own = (agreed, [*map(spec_of, keys)]), _marks(keys), [*map(layouts.get, keys)], seed, letter
        shapes, marks, sparse, seeds, letters = zip(*ranks.exchange("keys", own), strict=True)
        if differing := [rank for rank, shape in enumerate(shapes) if shape != shapes[0]]:
            raise RequirementError(
                f"Ranks 0 and {differing[0]} differ in their losses or their keys. Run the same "
                "pipeline on every rank, with the same keys in the same order, also those that a "
                "rank does not use."
            )
        if unlike := [key for key, *seen in zip(keys, *marks, strict=True) if len(set(seen)) > 1]:
            warn(
                f"The ranks hold different values of {describe(unlike)}. Start all of them from "
                "the same parameters, and list those in a fixed order: not as a set, nor by "
                "leaf_tensors. Join the cotangents of parameters, not of a rank's activations."
            )
        for key, *seen in zip(keys, *sparse, strict=True):
            run.is_sparse[key] = True in seen and False not in seen
    return itertools.count(seeds[0]), list(letters)


def _marks(keys: Sequence[Tensor]) -> list[str]:
    """The first entry of each parameter or computed key, as text so that NaN equals itself."""
    marked: list[Tensor] = [
        key for key in keys if (isinstance(key, nn.Parameter) or not key.is_leaf) and key.numel()
    ]
    firsts = [key.detach()[(0,) * key.ndim].to(marked[0].device) for key in marked]
    found = dict(zip(marked, torch.stack(firsts).tolist() if marked else [], strict=True))
    return [str(found.get(key)) for key in keys]
