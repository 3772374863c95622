"""MGDA: the shortest vector in the convex hull of the rows."""

from ._arrays import Array
from ._nonnegative import minimize
from ._solver import Rows, Solver


class MGDA(Solver):
    """``Σᵢ wᵢ gᵢ`` of least norm over ``w ≥ 0``, ``Σᵢ wᵢ = 1``, among the nonzero rows.

    Désidéri, "Multiple-gradient descent algorithm (MGDA) for multiobjective optimization", 2012.
    """

    def _solve(self, rows: Rows, preferences: Array) -> Array:
        cosines, _ = rows.definite()
        inverse_norms = rows.norms.min() / rows.norms
        weights = _shortest(cosines, inverse_norms) * inverse_norms
        return weights / weights.sum()


def is_stationary(rows: Rows, cosines: Array, ridge: float) -> bool:
    """Whether a positive combination of the rows vanishes, so that no direction helps them all."""
    if not ridge:
        return False
    x = _shortest(cosines, rows.xp.ones_like(rows.norms))
    return bool(x @ rows.cosines @ x <= 2 * ridge * (x @ x))


def _shortest(cosines: Array, a: Array) -> Array:
    """A positive multiple of the ``x ≥ 0`` that minimises ``xᵀ C x`` given ``aᵀ x = 1``."""
    # Minimising xᵀ C x + (aᵀ x - 1)² picks the same ray, and stays bounded where C is singular.
    return minimize(cosines + a * a[:, None], -a[None])[0]
