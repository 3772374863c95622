"""PCGrad: each row, stripped in turn of its conflict with every other."""

import torch

from ._arrays import Array, identity_like
from ._solver import Rows, Solver


class PCGrad(Solver):
    """``Σᵢ hᵢ``: from ``hᵢ = gᵢ``, ``hᵢ -= min(0, ⟨hᵢ, gⱼ⟩) gⱼ / ‖gⱼ‖²`` for each ``j ≠ i``.

    Each row meets the others in its own random order. Yu et al., "Gradient Surgery for Multi-Task
    Learning", 2020.
    """

    def _solve(self, rows: Rows, preferences: Array) -> Array:
        m = len(rows)
        orders: Array = torch.stack([torch.randperm(m, device="cpu") for _ in range(m)], dim=1)
        own: Array = torch.arange(m, device="cpu")
        if rows.xp is torch:
            orders, own = orders.to(rows.norms.device), own.to(rows.norms.device)
        else:
            orders, own = orders.numpy(), own.numpy()
        mixes = identity_like(rows.cosines)
        for others in orders:
            conflicts = (mixes * rows.cosines[others]).sum(1).clip(max=0)
            mixes[own, others] -= conflicts * (others != own)
        return rows.norms @ mixes / rows.norms
