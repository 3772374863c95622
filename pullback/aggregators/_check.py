"""Trials that show which of the usual properties an aggregator has."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ._base import Function
from ._foreign import checked
from ._registry import UserGramian, as_weighting, get
from ._resolve import resolve

_TOLERANCE = 1e-6
_TRIALS = 12

Run = Callable[..., Tensor]


class Report(dict[str, bool]):
    """Whether each property held. ``reasons`` says how the others failed."""

    def __init__(self, name: str, outcomes: dict[str, str | None]) -> None:
        super().__init__({key: reason is None for key, reason in outcomes.items()})
        self._name = name
        self.reasons = {key: reason for key, reason in outcomes.items() if reason is not None}

    def __str__(self) -> str:
        width = max(map(len, self))
        lines = [
            f"  {key:{width}}  {'yes' if held else 'no: ' + self.reasons[key]}"
            for key, held in self.items()
        ]
        return "\n".join([self._name, *lines])


def check_aggregator(aggregator: str | Function, *, rows: int = 5) -> Report:
    """Try an aggregator on fixed CPU matrices with ``rows`` rows, and report which properties hold.

    The report is a dict from property to bool that prints as a table. False comes with a
    counterexample; True means that none was found. Each trial runs on a copy of the aggregator,
    and torch's random state is restored. An aggregator that fails on ordinary input raises.

    >>> report = check_aggregator("mean")
    >>> report["permutation_invariant"], report["non_conflicting"]
    (True, False)
    """
    if not isinstance(rows, int) or rows < 2:
        raise ValueError(f"rows must be an integer of at least 2, not {rows!r}.")
    function = get(aggregator) if isinstance(aggregator, str) else aggregator
    resolved = resolve(function)
    name = aggregator if isinstance(aggregator, str) else resolved.name
    if as_weighting(getattr(function, "func", function)) is not None:
        function = UserGramian(name, function)

    def run(matrix: Tensor, *, seed: int = 0, in_place: bool = False) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            vector = copy.deepcopy(function)(matrix if in_place else matrix.clone())
        mend = "one entry per column"
        return checked(name, vector, matrix, "a matrix", matrix.shape[1], mend).detach()

    with torch.device("cpu"):  # Whatever the default is, since only the CPU's generator is seeded.
        matrices = list(_matrices(rows))
        run(matrices[0])
        outcomes = {key: _first_failure(law, run, matrices) for key, law in _LAWS.items()}
    return Report(name, outcomes)


def _first_failure(
    law: Callable[[Run, Tensor], Iterator[str]], run: Run, matrices: list[Tensor]
) -> str | None:
    try:
        return next((reason for matrix in matrices for reason in law(run, matrix)), None)
    except Exception as error:
        return f"raised {error!r}"


def _matrices(rows: int) -> Iterator[Tensor]:
    """Independent rows, one against another or amid the rest, with norms up to 100 times apart."""
    generator = torch.Generator().manual_seed(0)
    for trial in range(_TRIALS):
        noise = torch.randn(rows + 2, rows + 3, generator=generator, dtype=torch.float64)
        matrix = noise[2:] + noise[0, :rows, None] * noise[1]
        if trial % 2:
            matrix[-1] = _unit(matrix[:-1]).sum(0) + 0.2 * _unit(matrix[-1])
        else:
            matrix[1] -= 2 * matrix[0]
        exponents = torch.rand(rows, 1, generator=generator, dtype=torch.float64)
        yield _unit(matrix) * 10 ** (-(trial % 3) * exponents)


def _unit(vectors: Tensor) -> Tensor:
    return torch.nn.functional.normalize(vectors.double(), dim=-1, eps=1e-300)


def _close(vector: Tensor, expected: Tensor) -> bool:
    return bool((vector.double() - expected).norm() <= _TOLERANCE * expected.norm())


def _non_conflicting(run: Run, matrix: Tensor) -> Iterator[str]:
    cosine = (_unit(matrix) @ _unit(run(matrix))).min()
    if not cosine >= -_TOLERANCE:
        yield f"the result has cosine {cosine:.2g} with a row"


def _scale_free_direction(run: Run, matrix: Tensor) -> Iterator[str]:
    for factor in (1e-6, 1e6):
        if not _close(_unit(run(factor * matrix)), _unit(run(matrix))):
            yield f"the direction changes when the matrix is multiplied by {factor:g}"


def _homogeneous(run: Run, matrix: Tensor) -> Iterator[str]:
    for factor in (1e-6, 1e6):
        if not _close(run(factor * matrix), factor * run(matrix)):
            yield f"the result does not follow when the matrix is multiplied by {factor:g}"


def _row_scale_free_direction(run: Run, matrix: Tensor) -> Iterator[str]:
    factors = torch.logspace(-1, 1, len(matrix), dtype=matrix.dtype)[:, None]
    if not _close(_unit(run(factors * matrix)), _unit(run(matrix))):
        yield "the direction changes when the rows are rescaled separately"


def _permutation_invariant(run: Run, matrix: Tensor) -> Iterator[str]:
    for permuted in (matrix.roll(1, 0), matrix.flip(0)):
        if not _close(run(permuted), run(matrix)):
            yield "the result depends on the order of the rows"


def _deterministic(run: Run, matrix: Tensor) -> Iterator[str]:
    if not _close(run(matrix, seed=1), run(matrix)):
        yield "two calls on one matrix differ"


def _zero_gives_zero(run: Run, matrix: Tensor) -> Iterator[str]:
    if (run(torch.zeros_like(matrix)) != 0).any():
        yield "a zero matrix gives a result that is not zero"


def _finite_when_degenerate(run: Run, matrix: Tensor) -> Iterator[str]:
    cases = {"more rows than columns": matrix[:, :1]}
    for kind, factor in {"a zero row": 0, "duplicate rows": 1, "opposed rows": -1}.items():
        cases[kind] = torch.cat([factor * matrix[1:2], matrix[1:]])
    for kind, case in cases.items():
        if not run(case).isfinite().all():
            yield f"the result is not finite for {kind}"


def _propagates_non_finite(run: Run, matrix: Tensor) -> Iterator[str]:
    for row, value in ((0, torch.nan), (-1, torch.inf)):
        spoilt = matrix.clone()
        spoilt[row, 0] = value
        if run(spoilt).isfinite().all():
            yield f"a row with {value} gives a finite result"


def _keeps_input(run: Run, matrix: Tensor) -> Iterator[str]:
    given = matrix.clone()
    run(given, in_place=True)
    if not torch.equal(given, matrix):
        yield "the matrix is modified in place"


_LAWS = {
    law.__name__.lstrip("_"): law
    for law in (
        _non_conflicting,
        _scale_free_direction,
        _homogeneous,
        _row_scale_free_direction,
        _permutation_invariant,
        _deterministic,
        _zero_gives_zero,
        _finite_when_degenerate,
        _propagates_non_finite,
        _keeps_input,
    )
}
