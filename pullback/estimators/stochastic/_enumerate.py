"""Exact summation over a site's values."""

import math

from ._choices import Choices, pick
from ._estimator import Draw, Estimator
from ._site import Site


class Enumerate(Estimator):
    """Sums over all values: `E[f(z)] = Σ p(z) f(z)`, with no variance.

    An event of d coordinates with K values each takes Kᵈ branches, up to the graph's
    `max_branches`. A branch whose logit is -inf holds the mode instead, with weight zero.
    """

    unbiased = True
    order = math.inf

    def draw(self, site: Site) -> Draw:
        choices = Choices.finite(site, self)
        total = choices.size**choices.count
        site._require_branches(total, self)
        index = choices.outcomes(range(total))
        # Tensor.prod divides by its factors in the backward pass, and they may underflow.
        factors = pick(choices.probs, index)
        weight = math.prod(factors.unbind(-1), start=factors.new_ones(factors.shape[:-1]))
        return Draw(choices.values(choices.possible(index)), weight=weight)
