"""Times a forward and a backward pass of `sdeint` beside torchsde and a hand-written loop."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torchsde
from torch import Tensor, nn

from pullback.estimators import BrownianMotion, sdeint
from pullback.transforms import Diagonalize, Init, Jac

from .measure import Route, Work, milliseconds, peak_mebibytes

STATES, WIDTH, BATCH, STEPS = 8, 64, 128, 500


class Model(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.drift = nn.Sequential()
        for size in [STATES, *[WIDTH] * (depth - 1)]:
            self.drift.extend([nn.Linear(size, WIDTH), nn.Tanh()])
        self.drift.append(nn.Linear(WIDTH, STATES))
        self.scale = nn.Parameter(torch.full((STATES,), 0.5))
        self.register_buffer("y0", torch.randn(BATCH, STATES))

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self.drift(y)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self.scale * y.sigmoid()


def by_library(
    solver: Callable[..., Tensor], model: Model, steps: int = STEPS, **options: Any
) -> Tensor:
    # torchsde adds up its steps in the dtype of ts, and in float32 strays from a shared path.
    ts = torch.tensor([0.0, 1.0], dtype=torch.float64 if "bm" in options else torch.float32)
    ts = ts.to(model.y0.device)
    return solver(model, model.y0, ts, method="euler", dt=1 / steps, **options)[-1]


def by_hand(model: Model, bm: BrownianMotion | None = None) -> Tensor:
    y, dt, t = model.y0, 1 / STEPS, torch.zeros(())
    for i in range(STEPS):
        w = torch.randn_like(y) * math.sqrt(dt) if bm is None else bm(i * dt, (i + 1) * dt)
        y = y + model.f(t, y) * dt + model.g(t, y) * w
    return y


def objectives(y: Tensor) -> Tensor:
    return y.square().mean(0)


def jacobian(model: Model, y: Tensor) -> Tensor:
    losses = objectives(y)
    rows = (Jac(losses, model) << Diagonalize(losses) << Init(losses))({})
    return torch.cat([rows[param].flatten(1) for param in model.parameters()], dim=1)


def gradient(model: Model, y: Tensor) -> Tensor:
    grads = torch.autograd.grad(objectives(y).sum(), list(model.parameters()))
    return torch.cat([grad.flatten() for grad in grads])


def report(depth: int, scaling: bool, device: torch.device) -> None:
    """`scaling` adds the long solve and the memory figures, which take most of the time."""
    torch.manual_seed(0)
    model = Model(depth).to(device)
    ours = functools.partial(by_library, sdeint, model)
    # Each route: its solve, its backward pass, and the relative error that it may have.
    routes: dict[str, tuple[Callable[..., Tensor], Callable[[Model, Tensor], Tensor], float]] = {
        "pullback": (ours, gradient, 1e-4),
        "pullback, 8 objectives": (ours, jacobian, 1e-4),
        "pullback, continuous": (functools.partial(ours, adjoint="continuous"), gradient, 2e-2),
        "pullback, direct": (functools.partial(ours, adjoint="direct"), gradient, 1e-4),
        "hand-written loop": (functools.partial(by_hand, model), gradient, 1e-4),
        "torchsde.sdeint": (functools.partial(by_library, torchsde.sdeint, model), gradient, 2e-2),
        "torchsde.sdeint_adjoint": (
            functools.partial(by_library, torchsde.sdeint_adjoint, model),
            gradient,
            2e-2,
        ),
    }

    bm = BrownianMotion((BATCH, STATES), seed=0, dt=1 / STEPS, device=device)
    expected, errors = gradient(model, by_hand(model, bm)), {}
    for name, (solve, backward, allowed) in routes.items():
        found = backward(model, solve(bm=bm)).reshape(-1, len(expected)).sum(0)
        errors[name] = float((found - expected).norm() / expected.norm())
        if not errors[name] < allowed:
            raise SystemExit(f"{name} is {errors[name]:.1e} from the hand-written loop.")

    def route(solve: Callable[[], Tensor], backward: Callable[[Model, Tensor], Tensor]) -> Route:
        return Route(model, lambda: backward(model, solve()))

    def draw(sample: Callable[[int], Tensor]) -> None:
        for i in range(STEPS):
            sample(i)

    long = "pullback, 10× the steps"
    timed = {name: route(solve, backward) for name, (solve, backward, _) in routes.items()}
    if scaling:
        timed[long] = route(functools.partial(ours, 10 * STEPS), gradient)
    noise = {
        "BrownianMotion": Route(model, lambda: draw(lambda i: bm(i / STEPS, (i + 1) / STEPS))),
        "randn": Route(model, lambda: draw(lambda _: torch.randn_like(model.y0) * STEPS**-0.5)),
    }
    ms = milliseconds(Work("sde", model, objectives, [], timed | noise, seconds=15))
    peaks = {
        name: peak_mebibytes(timed[name])
        for name in ("pullback", "hand-written loop", long)
        if scaling
    }

    layers = f"{depth} hidden layer{'s' * (depth > 1)} of {WIDTH}"
    print(f"\n### SDE: {layers}, {STATES} states, batch {BATCH}, {STEPS} Euler steps\n")
    print("| Route | ms | × pullback | Peak MiB | Error |\n|---|--:|--:|--:|--:|")
    for name in timed:
        peak = f"{peaks[name]:.1f}" if name in peaks else ""
        error = f"{errors[name]:.0e}" if name in errors else ""
        print(f"| {name} | {ms[name]:,.0f} | {ms[name] / ms['pullback']:.2f} | {peak} | {error} |")

    print("\n| Ratio | Measured | Target |\n|---|--:|--:|")
    for above, below, target in [
        ("torchsde.sdeint_adjoint", "pullback", "≥ 7"),
        ("torchsde.sdeint", "pullback", "≥ 1.5"),
        ("pullback", "hand-written loop", "≤ 1.6"),
        ("torchsde.sdeint_adjoint", "pullback, continuous", "≥ 2"),
        ("pullback, 8 objectives", "pullback", "≤ 3"),
        (long, "pullback", "about 10"),
        ("BrownianMotion", "randn", "about 1"),
    ]:
        if above in ms:
            print(f"| Time: {above} / {below} | {ms[above] / ms[below]:.2f} | {target} |")
    if scaling:
        print(f"| Memory: {long} / pullback | {peaks[long] / peaks['pullback']:.2f} | ≤ 4 |")


def main(device: torch.device) -> None:
    for depth in (1, 2):
        report(depth, scaling=depth == 1, device=device)
