"""Sampling without replacement."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._choices import Choices, pick
from ._estimator import Draw, Estimator
from ._magic_box import tangent
from ._noise import log_exponential
from ._options import require_count
from ._site import Site


class UnorderedSet(Estimator):
    """Draws a set S of k distinct values (Kool et al., 2020). There are k branches.

    A value s has weight `p(s) R(S, s)`, the chance that it was drawn first given the set. The
    gradient is `Σ ∇p(s) R(S, s) (f(s) - b(s))`, where the baseline b(s) estimates E[f] from the
    rest of the set by second-order ratios. It is exact once S holds every possible value. The
    joint values of an event are never listed, so the event may be large.

    Args:
        baseline: Whether to subtract b, which needs k of 2 or more.
    """

    unbiased = True

    def __init__(self, k: int, *, baseline: bool = True) -> None:
        super().__init__()
        self.k, self.baseline = require_count(k, "k"), baseline

    def draw(self, site: Site) -> Draw:
        choices = Choices.finite(site, self)
        if self.k > choices.size**choices.count:
            site.refuse(
                f"UnorderedSet cannot draw {self.k} distinct values out of "
                f"{choices.size**choices.count}. Lower k, or use Enumerate."
            )
        if self.baseline and self.k < 2:
            site.refuse("the baseline of UnorderedSet needs k of 2 or more. Raise k, or drop it.")
        site._require_branches(self.k, self)
        logits = choices.logits.detach().double().log_softmax(-1)
        index = _first_to_arrive(logits, self.k)
        log_prob = pick(logits, index).sum(-1)
        index = torch.where(log_prob[..., None] == -math.inf, logits.argmax(-1), index)
        score = tangent(choices.log_prob(index)).movedim(0, -1)
        first, pairs = (x.to(score.dtype) for x in _posterior(log_prob.movedim(0, -1)))
        if self.baseline:
            slope = (pairs * (score[..., :, None] - score[..., None, :])).sum(-1)
        else:
            slope = first * score
        return Draw(choices.values(index), weight=(first + slope).movedim(-1, 0))

    def extra_repr(self) -> str:
        return f"k={self.k}" + ", baseline=False" * (not self.baseline)


def _first_to_arrive(logits: Tensor, k: int) -> Tensor:
    """k joint values without replacement, `[k, ..., count]`, by stochastic beam search.

    Each joint value arrives after an exponential time with its probability as the rate. A prefix
    arrives with its first completion, so the first k values extend the first k prefixes. Times
    are kept as logarithms.
    """
    *shape, _, size = logits.shape
    log_prob = logits.new_zeros(*shape, 1, 1)
    time = torch.full_like(log_prob, -math.inf)
    index = logits.new_zeros(*shape, 1, 0, dtype=torch.long)
    for step in logits.unbind(-2):
        log_prob = log_prob + step[..., None, :]
        wait = log_exponential(log_prob.shape, logits) - log_prob
        delay = wait + (-torch.expm1(wait.amin(-1, keepdim=True) - wait)).log()
        time = torch.where(log_prob == -math.inf, math.inf, torch.logaddexp(time, delay))
        time, kept = time.flatten(-2).topk(min(k, time.shape[-2] * size), largest=False)
        time, log_prob = time[..., None], log_prob.flatten(-2).gather(-1, kept)[..., None]
        prefix = index.take_along_dim(kept[..., None] // size, -2)
        index = torch.cat([prefix, kept[..., None] % size], -1)
    return index.movedim(-2, 0)


def _posterior(log_prob: Tensor) -> tuple[Tensor, Tensor]:
    """`p(s) R(S, s)`, and `p(s) p(s') R(S, s) R'(S, s, s')` for s' ≠ s, from `[..., k]`.

    With q the mass outside the set, the chance that its members arrive before all else is
    `∫ exp(x - eˣ) Π (1 - exp(-eˣ p/q)) dx`, and each ratio leaves one or two factors out. The
    integrand is analytic and dies off fast, so the trapezoid rule converges exponentially.
    """
    k, log_prob = log_prob.shape[-1], log_prob[..., None]
    step = min(0.3, 0.7 / math.sqrt(k))
    t = torch.arange(-9, math.log(2 * k + 40), step, dtype=log_prob.dtype, device=log_prob.device)
    stretch = (-t - 6).exp()  # The left tail is long and light, so its nodes spread out.
    x = t - stretch
    outside = (-torch.expm1(log_prob.logsumexp(-2, keepdim=True))).clamp(min=1e-300).log()
    rate = x + (log_prob - outside).masked_fill(log_prob == -math.inf, math.inf)
    # The log of a factor is the rate itself far to the left, and zero far to the right.
    held = rate.clamp(-40, 4)
    arrived = held.exp().neg_().expm1_().neg_().log_() + (rate - held).clamp_(max=0)
    density = (x - x.exp() + stretch.log1p() + arrived.sum(-2, keepdim=True)).softmax(-1)
    ratio = (log_prob - arrived).exp_()
    weighted = density * ratio
    pairs = weighted @ ratio.mT
    pairs.diagonal(dim1=-2, dim2=-1).zero_()
    return weighted.sum(-1), pairs
