from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from ..._precision import working
from .._base import Transform
from .._errors import RequirementError
from .._rows.base import Dense, Rows, times_rows
from .._rows.memory import require_memory
from .._values import Gradients, Values
from .agreement import Weight, as_weights, meet, shares
from .ranks import Group, Ranks

_BUCKET = 2**24
"""How many entries of small keys travel together."""


class AllReduce(Transform):
    """The mean of gradients, or of task rows, over the ranks of a `torch.distributed` group.

    Put it before `Aggregate`: the mean of aggregates is not the aggregate of the mean. Random
    aggregators after it draw the same numbers on every rank. A key that only some ranks reach
    counts as zero on the others. Per-sample rows are joined by the recipes instead.

    Args:
        group: By default, all ranks.
        weight: This rank's weight in the mean: a number, or one per row. If losses are means over
            different numbers of samples, give this rank's numbers.
    """

    _path_role = "transforms"

    def __init__(self, group: Group | None = None, *, weight: Weight = 1) -> None:
        self._group, self._weight = group, as_weights(weight, "The weight of AllReduce")

    def apply(self, values: Values) -> Values:
        rows = values._as_row() if isinstance(values, Gradients) else values
        ranks, keys = Ranks(self._group), list(rows)
        own = rows._per_row(
            self._weight if self._weight.ndim else self._weight.expand(rows.n_rows), "AllReduce"
        )
        letter = own.tolist(), [bool(entry) for entry in rows._entries.values()], rows._of_vectors
        letters = meet(ranks, keys, letter, (type(values).__name__, rows.n_rows))
        weights, reached, of_vectors = zip(*letters, strict=True)
        if any(of_vectors):
            raise RequirementError(
                "AllReduce is given the rows of a loss that is not a scalar, and would average one "
                "rank's sample with another's. For samples, use a recipe with batch_dim= and "
                "process_group=. For tasks, give Init and Diagonalize losses.unbind()."
            )

        entries: dict[Tensor, Rows | None] = dict.fromkeys(keys)
        counted = [flags for flags, weight in zip(reached, weights, strict=True) if any(weight)]
        keys = [key for key, *flags in zip(keys, *counted, strict=True) if any(flags)]
        require_memory(rows.n_rows, keys)
        factors = shares(weights)[ranks.own]
        for bucket in _buckets(keys, rows.n_rows):
            sizes = [rows.n_rows * key.numel() for key in bucket]
            flat = bucket[0].new_zeros(sum(sizes), dtype=working(bucket[0].dtype))
            scale = factors.to(flat.device)
            for key, piece in zip(bucket, flat.split(sizes), strict=True):
                entries[key] = dense = Dense(piece.view(rows.n_rows, *key.shape))
                if entry := rows._entries[key]:
                    dense.tensor.copy_(times_rows(scale, entry.dense()))
                    if not factors.all():  # A mean over no samples is NaN, which 0 cannot cancel.
                        dense.tensor[scale == 0] = 0
            ranks.sum_(flat)
        mean = rows._with(entries)
        return mean._only_row() if isinstance(values, Gradients) else mean


def _buckets(keys: Sequence[Tensor], rows: int) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for key in keys:
        alike = bucket and (key.dtype, key.device) == (bucket[0].dtype, bucket[0].device)
        if bucket and (not alike or size + rows * key.numel() > _BUCKET):
            yield bucket
            bucket, size = [], 0
        bucket.append(key)
        size += rows * key.numel()
    if bucket:
        yield bucket
