"""Times a step of a discrete VAE beside a hand-written surrogate and Pyro, and chains of sites."""

import math
from collections.abc import Callable
from functools import partial

import pyro
import pyro.distributions
import torch
from pyro.infer import TraceGraph_ELBO
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributions import Bernoulli
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from pullback.estimators import ScoreFunction, StochasticGraph

from .measure import Route, Work, milliseconds

PIXELS, HIDDEN, LATENT, BATCH, SAMPLES = 64, 128, 16, 64, 4
PRIOR = LATENT * math.log(2)


class VAE(nn.Module):
    """The model of examples/discrete_vae.py, with a step for each route. None validates its input.

    The KL term is in closed form, as there, or `sampled`, as `log q(z | x) - log p(z)` without its
    own gradient. Pyro always samples it. All have the same mean gradient.
    """

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = (
            nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs))
            for inputs, outputs in ((PIXELS, LATENT), (LATENT, PIXELS))
        )
        self.register_buffer("images", (torch.tensor(load_digits().data[:BATCH]) > 7).float())
        self.elbo = TraceGraph_ELBO(SAMPLES, max_plate_nesting=1, vectorize_particles=True)

    def error(self, z: Tensor) -> Tensor:
        logits = self.decoder(z)
        return cross_entropy(logits, self.images.expand_as(logits), reduction="none").sum(-1)

    def ours(self, sampled: bool) -> None:
        graph = StochasticGraph(SAMPLES, (BATCH,))
        q = Bernoulli(logits=self.encoder(self.images), validate_args=False)
        kl = None if sampled else graph.cost(PRIOR - q.entropy().sum(-1))
        z = graph.sample(q, ScoreFunction("loo"), event_dims=1)
        if kl is None:
            graph.cost(self.error(z) + PRIOR + q.log_prob(z).sum(-1).detach()).backward()
        else:
            (kl + graph.cost(self.error(z))).backward()

    def by_hand(self, sampled: bool) -> None:
        q = Bernoulli(logits=self.encoder(self.images), validate_args=False)
        z = (torch.rand(SAMPLES, BATCH, LATENT, device=q.logits.device) < q.probs).float()
        log_q = q.log_prob(z).sum(-1)
        cost = self.error(z) + PRIOR + log_q.detach() if sampled else self.error(z)
        fixed = cost.detach()
        advantage = fixed - (fixed.sum(0) - fixed) / (SAMPLES - 1)
        loss = (cost + advantage * log_q).mean()
        (loss if sampled else loss + (PRIOR - q.entropy().sum(-1)).mean()).backward()

    def with_pyro(self) -> None:
        """Pyro has no leave-one-out baseline, so it takes its moving average."""

        def model() -> None:
            with pyro.plate("images", BATCH, device=self.images.device):
                prior = pyro.distributions.Bernoulli(self.images.new_full((LATENT,), 0.5))
                logits = self.decoder(pyro.sample("z", prior.to_event(1)))
                likelihood = pyro.distributions.Bernoulli(logits=logits)
                pyro.sample("x", likelihood.to_event(1), obs=self.images)

        def guide() -> None:
            with pyro.plate("images", BATCH, device=self.images.device):
                q = pyro.distributions.Bernoulli(logits=self.encoder(self.images))
                baseline = {"use_decaying_avg_baseline": True}
                pyro.sample("z", q.to_event(1), infer={"baseline": baseline})

        self.elbo.loss_and_grads(model, guide)


def gradients(route: Route, steps: int) -> Tensor:
    torch.manual_seed(0)
    rows = []
    for _ in range(steps):
        route()
        rows.append(torch.cat([p.grad.flatten() for p in route.model.parameters()]))
    return torch.stack(rows)


def require(holds: object, fault: str) -> None:
    if not holds:
        raise SystemExit(fault)


def timed(model: nn.Module, routes: dict[str, Route]) -> dict[str, float]:
    return milliseconds(Work("", model, lambda _: [], [], routes))


def vae_step(sampled: bool, device: torch.device) -> None:
    model = VAE().to(device)
    routes = {
        "pullback": Route(model, partial(model.ours, sampled)),
        "hand-written surrogate": Route(model, partial(model.by_hand, sampled)),
        "Pyro TraceGraph_ELBO": Route(model, model.with_pyro),
    }
    ours, by_hand, pyros = (gradients(route, 300)[100:] for route in routes.values())
    require((ours - by_hand).norm() < 1e-4 * ours.norm(), "The surrogate's gradient differs.")
    pyros = pyros / BATCH  # Pyro sums over images, and draws other samples.
    error = ((ours.var(0) + pyros.var(0)).sum() / len(ours)).sqrt()
    require((ours - pyros).mean(0).norm() < 2 * error, "Pyro's mean gradient differs.")
    times = timed(model, routes)
    kl = "sampled KL" if sampled else "KL in closed form"
    print(f"\n### Discrete VAE on digits: batch {BATCH}, {SAMPLES} samples, leave-one-out, {kl}\n")
    print("| Route | ms | × hand-written | × pullback |\n|---|--:|--:|--:|")
    for name, ms in times.items():
        ratios = ms / times["hand-written surrogate"], ms / times["pullback"]
        print(f"| {name} | {ms:.3f} | {ratios[0]:.2f} | {ratios[1]:.2f} |", flush=True)


def chain(model: nn.Linear, sites: int, every_step: bool) -> Callable[[], None]:
    """A Markov chain of coins that costs one for each head, at every step or at the end."""

    def run() -> None:
        graph, estimator = StochasticGraph(SAMPLES, (BATCH,)), ScoreFunction("loo")
        z = model.bias.new_zeros(graph.shape)
        total = z.new_zeros(() if every_step else graph.shape)
        for _ in range(sites):
            coin = Bernoulli(logits=model(z[..., None])[..., 0], validate_args=False)
            z = graph.sample(coin, estimator)
            total = total + (graph.cost(z) if every_step else z)
        (total if every_step else graph.cost(total)).backward()

    return run


def chains(device: torch.device) -> None:
    model, shapes = nn.Linear(1, 1, device=device), {"one cost": False, "a cost per site": True}
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    routes = {
        f"{name} {sites}": Route(model, chain(model, sites, every_step))
        for name, every_step in shapes.items()
        for sites in (100, 1000)
    }
    for name, route in routes.items():
        # At zero weights each of the n coins adds 1/4 to the gradient of the bias.
        found = gradients(route, 5)[:, 1].mean() / int(name.split()[-1])
        require(abs(found - 0.25) < 0.05, f"{name}: the gradient per site is {found}, not 0.25.")
    times = timed(model, routes)
    print("\n### Chains of sites\n")
    print("| Costs | ms at 100 sites | ms at 1,000 sites | Ratio |\n|---|--:|--:|--:|")
    for name in shapes:
        short, long = times[f"{name} 100"], times[f"{name} 1000"]
        print(f"| {name} | {short:.1f} | {long:.1f} | {long / short:.1f} |", flush=True)


def main(device: torch.device) -> None:
    torch.manual_seed(0)
    with pyro.validation_enabled(False):
        vae_step(sampled=False, device=device)
        vae_step(sampled=True, device=device)
    chains(device)
