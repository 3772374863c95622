"""The base class of estimators, and what they return."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

from torch import Tensor, nn

from ._site import Site


@dataclass(eq=False)
class Draw:
    """A site's values, and the terms that give their distribution a gradient.

    With c the later cost, the site contributes `□(log_prob) Σₙ weightₙ cₙ + control`, where □ is
    `magic_box`. Each term may be left out.

    Attributes:
        value: `[*site.shape, *site.event_shape]`, with an axis of n branches in front if there is
            a weight. If it requires grad, the gradient also flows through it.
        log_prob: `[*site.shape]`.
        weight: `[n, *site.shape]`. Its values sum to one over the branches, and its derivatives
            say how much each branch's cost adds to the gradient.
        control: `[*site.shape]`. Only its derivatives count, and their mean must be zero.
    """

    value: Tensor
    _: KW_ONLY
    log_prob: Tensor | None = None
    weight: Tensor | None = None
    control: Tensor | None = None


class FirstOrderDraw(Draw):
    """One whose second derivative is wrong, whatever its estimator's `order`."""


class Estimator(nn.Module, ABC):
    """A way to draw a site and to differentiate through it. A subclass writes `draw`.

    Attributes:
        unbiased: Whether the mean of the estimate is the true derivative.
        condition: What that rests on, in words.
        order: The highest derivative that is right. A higher one raises.

    >>> class Reinforce(Estimator):
    ...     unbiased = True
    ...     def draw(self, site):
    ...         value = site.sample()
    ...         return Draw(value, log_prob=site.log_prob(value))
    """

    unbiased: bool = False
    condition: str = ""
    order: float = 1

    @abstractmethod
    def draw(self, site: Site) -> Draw:
        """Draws independently for each entry of `site.shape`."""
