"""The precision that every area computes in: float32 or better, whatever autocast says."""

from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
from torch import Tensor


def working(dtype: torch.dtype) -> torch.dtype:
    """The dtype to compute in: half precision is widened."""
    return dtype if dtype is torch.float32 else torch.promote_types(dtype, torch.float32)


def widened(tensor: Tensor, at_least: torch.dtype = torch.float32) -> Tensor:
    """`tensor` in a dtype that also holds `at_least`."""
    if tensor.dtype is at_least:
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, at_least))


def without_autocast() -> AbstractContextManager[object]:
    """Keeps an enclosing autocast region from rounding our products to half precision."""
    accelerator = torch.accelerator.current_accelerator()
    kinds = ("cpu",) if accelerator is None else ("cpu", accelerator.type)
    active = list(filter(torch.is_autocast_enabled, kinds))
    if not active:
        return nullcontext()
    stack = ExitStack()
    for kind in active:
        stack.enter_context(torch.autocast(kind, enabled=False))
    return stack
