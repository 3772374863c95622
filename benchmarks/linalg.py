"""Checks and times pullback.linalg beside torch.linalg.eigh."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from pullback.linalg import eigh, eigvalsh, inv_sqrtm

SIZES, DTYPES = (3, 8, 16, 32), (torch.float32, torch.float64)
SECONDS = 0.6


def covariances(count: int, n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    x = torch.randn(count, n, n, dtype=dtype, device=device)
    return torch.baddbmm(torch.eye(n).to(x), x, x.mT, beta=0.1, alpha=1 / n)


def milliseconds(routes: Sequence[Callable[[], object]], rounds: int = 5) -> list[float]:
    """Median times. The routes take turns, and a quick one runs several times in its turn."""
    times: list[list[float]] = [[] for _ in routes]
    for _ in range(rounds):
        for route, found in zip(routes, times, strict=True):
            end = time.perf_counter() + SECONDS / rounds / len(routes)
            while (start := time.perf_counter()) < end:
                route()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                found.append(time.perf_counter() - start)
    return [1e3 * statistics.median(found) for found in times]


def error(A: Tensor, solver: Callable[[Tensor], tuple[Tensor, Tensor]]) -> float:
    """The worst residual or loss of orthogonality among the last 4,096, in machine epsilons."""
    w, V = (x[-4096:].double() for x in solver(A))
    eps, A = torch.finfo(A.dtype).eps, A[-4096:]
    residual = (A.double() @ V - V * w.unsqueeze(-2)).norm(dim=(1, 2)) / A.norm(dim=(1, 2))
    drift = (V.mT @ V - torch.eye(A.shape[-1], device=A.device)).norm(dim=(1, 2))
    return float(torch.maximum(residual, drift).max() / eps)


def header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n\n| dtype | Batch | n | {' | '.join(columns)} |")
    print("|---|" + "--:|" * (2 + len(columns)))


def row(A: Tensor, *cells: str) -> None:
    dtype = str(A.dtype).removeprefix("torch.")
    print(f"| {dtype} | {len(A):,} | {A.shape[-1]} | {' | '.join(cells)} |", flush=True)


def race(ours: Callable[[], object], theirs: Callable[[], object], rounds: int = 5) -> list[str]:
    a, b = milliseconds([ours, theirs], rounds)
    return [f"{a:,.3f}", f"{b:,.3f}", f"{b / a:.2f}"]


def compare_solvers(A: Tensor) -> None:
    ours, theirs = error(A, eigh), error(A[-4096:], torch.linalg.eigh)
    if not ours <= 4 * max(theirs, A.shape[-1]):
        raise SystemExit(f"eigh is {ours:.0f} eps off on {list(A.shape)}, torch {theirs:.0f}.")
    rounds = 1 if A.numel() > 2**24 else 5
    parts = A.split(2**14) if A.is_cuda else [A]  # cuSOLVER rejects larger batches.
    times = race(partial(eigh, A), lambda: [torch.linalg.eigh(part) for part in parts], rounds)
    row(A, *times, f"{ours:.0f}", f"{theirs:.0f}")


def compare_eigenvalues(A: Tensor) -> None:
    torch.testing.assert_close(eigvalsh(A), torch.linalg.eigvalsh(A), rtol=1e-4, atol=1e-5)
    row(A, *race(partial(eigvalsh, A), partial(torch.linalg.eigvalsh, A)))


def inv_sqrtm_on_torch(A: Tensor) -> Tensor:
    w, V = torch.linalg.eigh(A)
    return (V * w.rsqrt().unsqueeze(-2)) @ V.mT


def compare_whitening(A: Tensor) -> None:
    cotangent = torch.randn_like(A)

    def gradient(function: Callable[[Tensor], Tensor], A: Tensor) -> Tensor:
        return torch.autograd.grad(function(x := A.detach().requires_grad_()), x, cotangent.to(A))[
            0
        ]

    exact = gradient(inv_sqrtm_on_torch, A.double())
    routes = [partial(gradient, function, A) for function in (inv_sqrtm, inv_sqrtm_on_torch)]
    ours, theirs = (((f() - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))).max() for f in routes)
    if not ours < 1e-4:
        raise SystemExit(f"The gradient of inv_sqrtm is {ours:.0e} off on {list(A.shape)}.")
    row(A, *race(*routes), f"{ours:.0e}", f"{theirs:.0e}")


def main(device: torch.device) -> None:
    inputs = partial(covariances, device=device)
    times = ("pullback ms", "torch ms", "Speed-up")
    header("eigh", *times, "Error in eps", "torch's")
    for dtype, count in [*((dtype, 4096) for dtype in DTYPES), (DTYPES[0], 64), (DTYPES[0], 10**5)]:
        for n in SIZES:
            compare_solvers(inputs(count, n, dtype))
    for count, n in [(256, 64), (1, 3), (1, 64), (1, 512)]:
        compare_solvers(inputs(count, n, torch.float32))

    header("eigvalsh", *times)
    for n in SIZES:
        compare_eigenvalues(inputs(4096, n, torch.float32))

    header("inv_sqrtm, forward and backward", *times, "Worst gradient error", "torch's")
    for count in (4096, 64):
        for n in SIZES:
            compare_whitening(inputs(count, n, torch.float32))
