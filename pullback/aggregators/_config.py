"""ConFIG: the same cosine with every row."""

from ._arrays import Array
from ._options import Vector
from ._solver import Rows, Solver


class ConFIG(Solver):
    """``(Σᵢ ⟨gᵢ, v⟩) v``, with ``v`` the unit vector along ``U⁺ p`` and ``U`` the unit rows.

    Liu, Chu and Thuerey, "ConFIG: Towards Conflict-free Training of Physics Informed Neural
    Networks", 2025.
    """

    def __init__(self, *, pref_vector: Vector | None = None) -> None:
        self._prefer(pref_vector)

    def _solve(self, rows: Rows, preferences: Array) -> Array:
        x = rows.least_squares(preferences)
        slopes = rows.cosines @ x
        squared_norm = x @ slopes
        return x / rows.norms * (rows.norms @ slopes / squared_norm) if squared_norm > 0 else 0 * x
