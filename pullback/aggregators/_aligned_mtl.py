"""Aligned-MTL: the mean of the rows once their singular values are made equal."""

from ._arrays import Array, namespace
from ._options import Vector
from ._solver import Rows, Solver

_SCALE_MODES = ("min", "median", "rmse")
_TRUSTED_RANGE = 1e-6


class AlignedMTL(Solver):
    """``σ V Uᵀ p``, where ``J = U S Vᵀ`` and ``σ`` is the least nonzero singular value.

    ``scale_mode`` may make ``σ`` their lower median or root mean square. Senushkin et al.,
    "Independent Component Alignment for Multi-Task Learning", 2023.
    """

    def __init__(self, *, pref_vector: Vector | None = None, scale_mode: str = "min") -> None:
        if scale_mode not in _SCALE_MODES:
            raise ValueError(f"scale_mode must be one of {_SCALE_MODES}, not {scale_mode!r}.")
        self._prefer(pref_vector)
        self._scale_mode = scale_mode

    def _solve(self, rows: Rows, preferences: Array) -> Array:
        # The Gramian's own eigenvalues square the ratio of norms, and lose the short rows. So
        # write the rows in an orthonormal basis of their span, longest first, and decompose that.
        xp = rows.xp
        values, vectors = rows.spectrum()
        roots = xp.sqrt(values)
        order = (-rows.norms).argsort()
        basis, triangle = xp.linalg.qr((vectors * roots)[order].T)
        graded = rows.norms[order][:, None] * triangle.T
        left, singular, right = _graded_svd(graded)
        direction = basis @ (preferences[order] @ left @ right)
        return vectors @ (direction / roots) * (self._scale(singular) / rows.norms)

    def _scale(self, descending: Array) -> Array:
        if self._scale_mode == "rmse":
            return (descending**2).mean() ** 0.5
        return descending[-1 if self._scale_mode == "min" else len(descending) // 2]


def _graded_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """The thin SVD of a matrix whose rows shrink downwards, accurate in its least values too.

    LAPACK's errors scale with the largest singular value, so the part far below it is split off
    and decomposed again.
    """
    xp = namespace(matrix)
    left, singular, right = xp.linalg.svd(matrix, full_matrices=False)
    k = int((singular >= _TRUSTED_RANGE * singular[0]).sum())
    if k < len(singular):
        basis, triangle = xp.linalg.qr(matrix @ right.T)
        rest_left, singular[k:], rest_right = _graded_svd(triangle[k:, k:])
        left[:, k:] = basis[:, k:] @ rest_left
        right[k:] = rest_right @ right[k:]
    return left, singular, right
