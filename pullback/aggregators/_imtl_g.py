"""IMTL-G: the same progress along every row's direction."""

from ._arrays import Array
from ._solver import Rows, Solver


class IMTLG(Solver):
    """``Σᵢ wᵢ gᵢ`` with ``Σᵢ wᵢ = 1`` and the same projection on every ``gᵢ / ‖gᵢ‖``.

    For dependent rows the projections are equal in the least-squares sense. Liu et al., "Towards
    Impartial Multi-task Learning", 2021.
    """

    def _solve(self, rows: Rows, preferences: Array) -> Array:
        weights = rows.least_squares(rows.xp.ones_like(rows.norms)) / rows.norms
        total = weights.sum()
        return weights / total if abs(total) > rows.noise * abs(weights).sum() else 0 * weights
