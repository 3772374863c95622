"""Gumbel noise, and the softmax that relaxes it."""

import torch
from torch import Tensor


def softmax(x: Tensor) -> Tensor:
    """Along the last axis. torch is several times slower if that is short, unless it goes first."""
    return x.movedim(-1, 0).softmax(0).movedim(0, -1) if x.shape[-1] < 8 else x.softmax(-1)


def log_exponential(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """The logarithm of Exp(1) noise, which is minus Gumbel noise. It is always finite."""
    uniform = torch.rand(shape, dtype=like.dtype, device=like.device)
    return uniform.clamp_(min=torch.finfo(like.dtype).tiny).log_().neg_().log_()


def conditional_gumbel(logits: Tensor, chosen: Tensor, *draws: int) -> Tensor:
    """`logits` plus Gumbel noise, given that the one-hot `chosen` marks the largest sum.

    The logits are normalised, and the result is differentiable in them.
    """
    noise = log_exponential((*draws, *logits.shape), logits)
    first = (noise * chosen).sum(-1, keepdim=True)
    return -torch.where(chosen > 0, first, torch.logaddexp(noise - logits, first))
