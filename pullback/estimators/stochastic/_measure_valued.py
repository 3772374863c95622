"""Measure-valued derivatives."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal, Poisson

from ._choices import Choices, pick
from ._distributions import draws_as
from ._estimator import Draw, Estimator
from ._magic_box import tangent
from ._noise import log_exponential
from ._site import Site


class MeasureValued(Estimator):
    """Writes the derivative of a density as a difference of two: `∇p = c (p⁺ - p⁻)`.

    The first branch is an ordinary draw z. Each of the others changes one coordinate of it, and
    the gradient is a sum of differences from `f(z)`, so the cost may have jumps. Each coordinate
    takes K - 1 branches if it has K values, one if it is Poisson, and three if it is Normal
    (Mohamed et al., 2020).
    """

    unbiased = True

    def draw(self, site: Site) -> Draw:
        distribution: Any = site.distribution
        count, normal = math.prod(site._coordinates), draws_as(distribution, Normal)
        if normal or draws_as(distribution, Poisson):
            site._require_branches(1 + count * (3 if normal else 1), self)
            value = site.sample()
            base = value.reshape(*site.shape, count)
            if normal:
                others, slopes = _normal(site, distribution, base)
            else:
                others, slopes = base[None] + 1, tangent(site._flat(distribution.rate))[None]
            branches, weight = _one_at_a_time(base, others, slopes)
            return Draw(branches.reshape(len(branches), *value.shape), weight=weight)
        if not distribution.has_enumerate_support:
            site._refuse_distribution(self, "Normal, Poisson or finitely many values")
        choices = Choices.finite(site, self)
        site._require_branches(1 + count * (choices.size - 1), self)
        base = choices.sample()
        steps = torch.arange(1, choices.size, device=base.device)
        others = (base + steps.view(-1, *[1] * base.ndim)) % choices.size
        slopes = tangent(pick(choices.probs, others))
        branches, weight = _one_at_a_time(base, choices.possible(others), slopes)
        return Draw(choices.values(branches), weight=weight)


def _normal(site: Site, distribution: Normal, base: Tensor) -> tuple[Tensor, Tensor]:
    """The mean takes a Rayleigh variable each way, and the scale a double-sided Maxwell one."""
    loc, scale = site._flat(distribution.loc), site._flat(distribution.scale)
    mean, width = loc.detach(), scale.detach()
    noise = (base - mean) / width
    rayleigh = (2 * log_exponential(mean.shape, mean).exp()).sqrt()
    maxwell = torch.hypot(noise, rayleigh).copysign(noise)
    shift = tangent(loc) / (width * math.sqrt(2 * math.pi))
    others = mean + width * torch.stack([rayleigh, -rayleigh, maxwell])
    return others, torch.stack([shift, -shift, tangent(scale) / width])


def _one_at_a_time(base: Tensor, others: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """Branches and weights for `f(base) + Σ slope (f(base with one coordinate changed) - f(base))`.

    `base` is `[..., count]`, and the other two have one more axis in front.
    """
    count = base.shape[-1]
    changed = torch.eye(count, dtype=torch.bool, device=base.device)
    branches = torch.where(changed.view(count, *[1] * base.ndim, count), others, base)
    slopes = slopes.movedim(-1, 0).flatten(0, 1)
    weight = torch.cat([1 - slopes.sum(0, keepdim=True), slopes])
    return torch.cat([base[None], branches.flatten(0, 1)]), weight
