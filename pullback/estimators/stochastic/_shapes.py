"""How the axes of a distribution line up with those of a graph."""

import torch
from torch.distributions import Distribution

from ._options import require_count


def broadcasts(shape: torch.Size, target: torch.Size) -> bool:
    """Whether `shape` can be expanded to `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def event_shape(
    name: str, distribution: Distribution, event_dims: int, shape: torch.Size, batch_ndim: int
) -> torch.Size:
    """The shape of one draw. The last `batch_ndim` axes of the graph's `shape` are examples."""
    batch = distribution.batch_shape
    cut = len(batch) - require_count(event_dims, f"Site {name!r}: event_dims", 0)
    if cut < 0 or not broadcasts(batch[:cut], shape):
        raise ValueError(
            f"Site {name!r}: the distribution has batch shape {list(batch)}, and without its "
            f"last event_dims={event_dims} axes that must broadcast to {list(shape)}. Set "
            "event_dims to the number of axes of one draw, or mend the graph's batch_shape."
        )
    if spare := _spare_axes(batch[:cut], shape, batch_ndim):
        raise ValueError(
            f"Site {name!r}: the distribution's batch shape {list(batch)} lines up with "
            f"{list(shape)} in two ways. If the axes of size 1 belong to one draw, pass "
            f"event_dims={event_dims + spare}. If the parameters do differ from draw to draw, "
            "expand them to graph.shape."
        )
    return batch[cut:] + distribution.event_shape


def _spare_axes(batch: torch.Size, shape: torch.Size, batch_ndim: int) -> int:
    """How many last axes of size 1 may have pushed the others onto draws or branches by chance.

    What is computed from samples never varies over the draws while it is shared along a later axis.
    """
    if len(batch) > batch_ndim and batch[: len(batch) - batch_ndim].numel() > 1:
        for count in range(1, len(batch)):
            if batch[-count] != 1:
                break
            if shape[-count:].numel() > 1 and broadcasts(batch[:-count], shape):
                return count
    return 0
