"""Biased estimators that differentiate the cost at a discrete or relaxed sample.

Each takes Bernoulli, Categorical and OneHotCategorical. An index cannot carry a gradient, so a
Categorical gives vectors, as OneHotCategorical does.
"""

from __future__ import annotations

from abc import abstractmethod

from torch import Tensor

from ._choices import Choices
from ._estimator import Draw, Estimator
from ._magic_box import tangent
from ._noise import conditional_gumbel, softmax
from ._options import require_count, require_temperature
from ._site import Site


class _Relaxation(Estimator):
    @abstractmethod
    def _point(self, choices: Choices) -> Tensor:
        """A point of the simplex for each coordinate."""

    def draw(self, site: Site) -> Draw:
        choices = Choices.relaxable(site, self)
        return Draw(choices.relaxed(self._point(choices)))


class _Tempered(_Relaxation):
    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        self.temperature = temperature

    @property
    def temperature(self) -> float:
        """It may be set between steps, to anneal it."""
        return self._temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._temperature = require_temperature(value)

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"


class GumbelSoftmax(_Tempered):
    """The relaxed sample `softmax((logits + G) / temperature)`, with G Gumbel noise. Biased.

    A lower temperature means less bias and more variance (Jang et al., 2017; Maddison et al.,
    2017). A Categorical gives vectors, as OneHotCategorical does.

    Args:
        hard: Whether the value is the discrete sample, with the relaxed one's gradient.
    """

    def __init__(self, temperature: float = 1.0, *, hard: bool = False) -> None:
        super().__init__(temperature)
        self.hard = hard

    def _point(self, choices: Choices) -> Tensor:
        perturbed = choices.perturbed(choices.logits)
        soft = softmax(perturbed / self.temperature)
        return choices.one_hot(perturbed.argmax(-1)) + tangent(soft) if self.hard else soft

    def extra_repr(self) -> str:
        return super().extra_repr() + ", hard=True" * self.hard


class GumbelRao(_Tempered):
    """Hard `GumbelSoftmax`, averaged over the noise that gives the same sample. Biased.

    It has the same mean and less variance, for one evaluation of the cost (Paulus et al., 2021).

    Args:
        draws: How many draws of that noise are averaged.
    """

    def __init__(self, temperature: float = 1.0, *, draws: int = 10) -> None:
        super().__init__(temperature)
        self.draws = require_count(draws, "draws")

    def _point(self, choices: Choices) -> Tensor:
        hard, logits = choices.one_hot(choices.sample()), choices.logits
        perturbed = conditional_gumbel(logits.detach(), hard, self.draws) + tangent(logits)
        return hard + tangent(softmax(perturbed / self.temperature).mean(0))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, draws={self.draws}"


class StraightThrough(_Relaxation):
    """The discrete sample D, with the gradient of its mean: `J(p) ∇f(D)` for the logits. Biased.

    Here `J(q) = diag(q) - q qᵀ`. A Categorical gives one-hot vectors.
    """

    condition = "unbiased only if the cost is linear in each coordinate"

    def _point(self, choices: Choices) -> Tensor:
        return choices.one_hot(choices.sample()) + tangent(choices.probs)


class ReinMax(_Tempered):
    """The discrete sample D, with `[2 J((D + p) / 2) - ½ J(p)] ∇f(D)` for the logits. Biased.

    Here `J(q) = diag(q) - q qᵀ`. This is Heun's rule where `StraightThrough` is Euler's (Liu et
    al., 2023). The temperature applies to the p in the first term.
    """

    condition = "unbiased only if the cost is quadratic in each coordinate, at temperature 1"

    def _point(self, choices: Choices) -> Tensor:
        hard, logits = choices.one_hot(choices.sample()), choices.logits
        middle = (hard + softmax(logits.detach() / self.temperature)) / 2
        change = tangent(logits)
        through_middle = middle * (change - (middle * change).sum(-1, keepdim=True))
        return hard + 2 * through_middle - tangent(softmax(logits)) / 2
