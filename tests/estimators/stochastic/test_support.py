"""The score function refuses a support that moves, and only that."""

import pytest
import torch
from torch.distributions import (
    AffineTransform,
    Categorical,
    CatTransform,
    ComposeTransform,
    CumulativeDistributionTransform,
    Exponential,
    ExpTransform,
    Gumbel,
    Independent,
    Kumaraswamy,
    LogNormal,
    MixtureSameFamily,
    Normal,
    Pareto,
    Poisson,
    PowerTransform,
    SigmoidTransform,
    Transform,
    TransformedDistribution,
    Uniform,
    constraints,
)

from pullback.estimators import ScoreFunction, StochasticGraph
from tests.estimators.stochastic.problems import leaf

LOGIT = SigmoidTransform().inv
NORMAL_CDF = CumulativeDistributionTransform(Normal(0.0, 1.0))


def flow(base, *transforms):
    return TransformedDistribution(base, list(transforms))


def unit(*shape):
    return Independent(Uniform(torch.zeros(shape), 1.0), len(shape))


def positive(*shape):
    return Independent(Exponential(torch.ones(shape)), len(shape))


class Late(TransformedDistribution):
    def __init__(self, start):
        super().__init__(Exponential(torch.ones(start.shape)), AffineTransform(start, 1))


class Coupling(Transform):
    """Transforms the last coordinate given the first. Its parameter is hidden in a closure."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, make):
        super().__init__()
        self.make = make

    def _call(self, x):
        return torch.cat([x[..., :-1], self.make(x[..., :1])(x[..., -1:])], -1)

    def _inverse(self, y):
        return torch.cat([y[..., :-1], self.make(y[..., :1]).inv(y[..., -1:])], -1)

    def log_abs_det_jacobian(self, x, y):
        return self.make(x[..., :1]).log_abs_det_jacobian(x[..., -1:], y[..., -1:]).sum(-1)


MOVING = [
    lambda a: Uniform(0.0, a),
    lambda a: Pareto(a, 2.0),
    Late,
    lambda a: MixtureSameFamily(Categorical(torch.ones(2)), Late(torch.stack([a, 2 * a]))),
    lambda a: flow(positive(), AffineTransform(a, 1)),
    lambda a: flow(positive(), AffineTransform(a + 1e4, 1)),
    lambda a: flow(positive(), ComposeTransform([AffineTransform(a, 1)])),
    lambda a: flow(positive(), AffineTransform(a, 1).inv),
    lambda a: flow(positive(), ExpTransform(), AffineTransform(0, a)),
    lambda a: flow(positive(), CumulativeDistributionTransform(Normal(a, 1.0))),
    lambda a: flow(positive(3), Coupling(lambda x: AffineTransform(a * x, 1))),
    lambda a: flow(positive(2), AffineTransform(torch.stack([a, -a]), 1, event_dim=1)),
    lambda a: flow(positive(2), CatTransform([ExpTransform(), AffineTransform(a, 1)], -1)),
    lambda a: flow(unit(), AffineTransform(0, a)),
    lambda a: flow(unit(), AffineTransform(0, a, cache_size=1)),
    lambda a: flow(unit(), AffineTransform(0, a).inv),
    lambda a: flow(Uniform(0.0, 2.0), PowerTransform(a)),
    lambda a: flow(Late(torch.tensor(1.0)), AffineTransform(0, a)),
    lambda a: flow(LogNormal(0.0, 1.0), AffineTransform(a, 1)),
    lambda a: flow(Poisson(1.0), AffineTransform(0, a)),
    lambda a: flow(Normal(0.0, 3.0), SigmoidTransform(), AffineTransform(0, a)),
    lambda a: flow(Normal(0.0, 1.0), ComposeTransform([NORMAL_CDF, AffineTransform(0, a)])),
]
FIXED = [
    lambda a: LogNormal(a, 1.0),
    lambda a: Gumbel(a, 1.0),
    lambda a: Kumaraswamy(a, 2.0),
    lambda a: flow(Exponential(a), AffineTransform(1, 2)),
    lambda a: flow(Normal(0.0, 1.0), AffineTransform(a, 1), SigmoidTransform()),
    lambda a: flow(Normal(a, 1.0), SigmoidTransform(), AffineTransform(1, 2)),
    lambda a: flow(Normal(0.0, 1.0), ExpTransform(), AffineTransform(0, a)),
    lambda a: flow(positive(), AffineTransform(0, a)),
    lambda a: flow(positive(), AffineTransform(0, a).inv),
    lambda a: flow(positive(), PowerTransform(a), AffineTransform(0, a)),
    lambda a: flow(positive(), ExpTransform().inv, AffineTransform(a, a)),
    lambda a: flow(positive(3), Coupling(lambda x: AffineTransform(0, 1 + a * x))),
    lambda a: flow(unit(), PowerTransform(a)),
    lambda a: flow(unit(), LOGIT, AffineTransform(a, a)),
    lambda a: flow(unit(), LOGIT, AffineTransform(a, 2 * a), SigmoidTransform()),
    lambda a: flow(unit(3), Coupling(lambda x: PowerTransform(1 + a * x))),
]
MODES = {
    "reverse": lambda f, a: torch.autograd.grad(f(a.requires_grad_()), a)[0],
    "func": lambda f, a: torch.func.grad(f)(a),
    "forward": lambda f, a: torch.func.jvp(f, (a,), (torch.ones_like(a),))[1],
}


def slope(make, mode, samples):
    def mean(a):
        torch.manual_seed(0)
        graph = StochasticGraph(samples)
        z = graph.sample(make(a), ScoreFunction(), name="z")
        return graph.cost(z.reshape(samples, -1)[:, -1].tanh())

    return MODES[mode](mean, torch.tensor(1.5))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("make", MOVING)
def test_a_support_that_moves_is_refused(make, mode):
    with pytest.raises(ValueError, match=r"Site 'z': the support of .* moves.* Use Pathwise"):
        slope(make, mode, 1)


@pytest.mark.parametrize("make", FIXED)
def test_a_fixed_support_gives_the_pathwise_gradient_in_every_mode(make):
    a = torch.tensor(1.5, requires_grad=True)
    z = make(a).rsample((20_000,))
    (expected,) = torch.autograd.grad(z.reshape(len(z), -1)[:, -1].tanh().mean(), a)
    reverse, *others = (slope(make, mode, len(z)) for mode in MODES)
    assert abs(reverse - expected) < 0.02
    torch.testing.assert_close(others, [reverse] * 2, rtol=1e-3, atol=1e-5)


def test_the_check_runs_no_hook():
    x, calls = leaf(0.5), []
    scale = x.exp()
    for tensor in (x, scale):
        tensor.register_hook(calls.append)
    StochasticGraph().sample(flow(positive(), AffineTransform(0, scale)), ScoreFunction())
    assert not calls
