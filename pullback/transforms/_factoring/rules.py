"""One rule for each way that a layer uses a weight.

A rule takes the cotangents of a node's output and gives the rows of one operand, or None if the
samples lie along an axis that it cannot keep apart.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..._precision import widened, working
from .._autograd.graph import kind
from .._autograd.internals import Node, saved
from .._rows.base import Dense, Rows
from .._rows.convolution import Convolved, Geometry
from .._rows.lookup import Lookup
from .._rows.outer import Outer
from .layout import Layout


class NotStrided(Exception):
    """The node saved a sparse tensor, which no rule reads."""


class Use(NamedTuple):
    node: Node
    operand: tuple[int, ...]
    cotangents: Tensor
    """Of the node's output: `[sweeps, *output shape]`."""
    layout: Layout

    def saved(self, name: str) -> Any:
        value = saved(self.node, name)
        if isinstance(value, Tensor) and value.layout is not torch.strided:
            raise NotStrided
        return value

    def summed(self, values: Tensor, kept: tuple[int, ...] | None = None) -> Dense | None:
        """Sums `[sweeps, *output shape]` to the operand, which broadcasts as the shape `kept`."""
        kept = self.operand if kept is None else kept
        kept = (1,) * (values.ndim - 1 - len(kept)) + kept
        if self.layout.samples > 1 and kept[self.layout.axis] != 1:
            return None
        values = self.layout.split(values)
        axes = [axis for axis, size in enumerate(kept, 2) if size == 1 != values.shape[axis]]
        if axes:
            values = values.sum(axes, dtype=working(values.dtype))
        return Dense(values.reshape(values.shape[0] * values.shape[1], *self.operand))

    def by_channel(self, values: Tensor) -> Dense | None:
        """Sums over all but the channel axis, the second."""
        return self.summed(values, (*self.operand, *[1] * (values.ndim - 3)))

    def times(self, name: str, values: Tensor) -> Tensor:
        """`values` times a saved scalar."""
        factor = self.saved(name)
        return values if factor == 1 else values * factor


Rule: TypeAlias = Callable[[Use], Rows | None]


def _product(use: Use, other: str, on_right: bool, alpha: bool = False) -> Rows | None:
    """`out = other @ operand` if `on_right`, or else `out = operand @ other`."""
    cotangents = use.times("alpha", use.cotangents) if alpha else use.cotangents
    tokens = cotangents.ndim - (3 if on_right else 2)
    if not use.layout.along(tokens):
        return None
    inputs = use.saved(other)
    if cotangents.ndim == 3 and on_right and use.layout.outer == 1:  # Nearly every linear layer.
        (sweeps, count, width), samples = cotangents.shape, use.layout.samples
        shape = samples, 1, count // samples
        return Outer.of(inputs.reshape(1, *shape, -1), cotangents.reshape(sweeps, *shape, width))
    factors = [use.layout.split(x) for x in (inputs.unsqueeze(0), cotangents)]
    if cotangents.ndim == 3:
        factors = [factor.unsqueeze(2) for factor in factors]
    return Outer.of(*factors) if on_right else Outer.of(factors[1].mT, factors[0].mT)


def _vector_product(use: Use, matrix: str) -> Rows | None:
    """`out = matrix @ operand`."""
    pair = use.cotangents.unsqueeze(-1), use.saved(matrix).unsqueeze(0)
    return Outer.of(*(use.layout.split(factor).unsqueeze(2) for factor in pair))


def _kernel(use: Use) -> Rows | None:
    if not use.layout.along(0):
        return None
    kernel = use.operand[2:]
    steps = (use.saved(name) for name in ("stride", "padding", "dilation"))
    stride, padding, dilation = (step * (len(kernel) // len(step)) for step in steps)
    geometry = Geometry(kernel, stride, padding, dilation, use.saved("groups"))
    pair = [use.layout.split(x) for x in (use.cotangents, use.saved("input").unsqueeze(0))]
    response, image = reversed(pair) if use.saved("transposed") else pair
    return Convolved(response, image, geometry)


def _table(use: Use) -> Rows | None:
    indices, cotangents = use.saved("indices"), use.cotangents
    if use.layout.samples > 1 and use.layout.axis == indices.ndim:
        return None
    if use.saved("padding_idx") >= 0:
        cotangents = cotangents.masked_fill((indices == use.saved("padding_idx"))[..., None], 0)
    split = (use.layout.split(x) for x in (indices[None, ..., None], cotangents))
    indices, cotangents = (x.reshape(*x.shape[:2], 1, -1, x.shape[-1]) for x in split)
    return Lookup(indices, cotangents, use.operand[0])


def _standardised(
    use: Use, inputs: Tensor, mean: Tensor | int, inverse_deviation: Tensor
) -> Tensor:
    """The cotangents times the standardised input."""
    centred = widened(inputs) - mean
    return use.cotangents * centred.mul_(inverse_deviation).reshape(use.cotangents.shape[1:])


def _layer_norm_gain(use: Use) -> Rows | None:
    return use.summed(_standardised(use, *map(use.saved, ("input", "result1", "result2"))))


def _rms_norm_gain(use: Use) -> Rows | None:
    inputs = use.saved("input").reshape(-1, math.prod(use.operand))
    return use.summed(_standardised(use, inputs, 0, use.saved("result1").reshape(-1, 1)))


def _group_norm_gain(use: Use) -> Rows | None:
    shape = use.saved("N"), use.saved("group"), -1
    tensors = (use.saved(name).reshape(shape) for name in ("input", "result1", "result2"))
    return use.by_channel(_standardised(use, *tensors))


def _batch_norm_gain(use: Use, eps: str = "eps") -> Rows | None:
    if use.saved("training"):
        mean, inverse_deviation = use.saved("result1"), use.saved("result2")
    else:
        mean, variance = use.saved("running_mean"), use.saved("running_var")
        inverse_deviation = (variance.to(working(variance.dtype)) + use.saved(eps)).rsqrt()
    shape = -1, *[1] * (use.cotangents.ndim - 3)
    statistics = mean.reshape(shape), inverse_deviation.reshape(shape)
    return use.by_channel(_standardised(use, use.saved("input"), *statistics))


def _shift(use: Use) -> Rows | None:
    return use.summed(use.cotangents)


def _scaled_shift(use: Use, factor: str, sign: int = 1) -> Rows | None:
    return use.summed(use.times(factor, use.cotangents if sign > 0 else -use.cotangents))


def _channel_shift(use: Use) -> Rows | None:
    return use.by_channel(use.cotangents)


def _gain(use: Use, other: str) -> Rows | None:
    return use.summed(use.cotangents * use.saved(other))


def _numerator(use: Use) -> Rows | None:
    return use.summed(use.cotangents / use.saved("other"))


def _products(left: str, right: str, first_slot: int = 0) -> dict[int, Rule]:
    with_bias = first_slot > 0
    rules: dict[int, Rule] = {
        first_slot: partial(_product, other=right, on_right=False, alpha=with_bias),
        first_slot + 1: partial(_product, other=left, on_right=True, alpha=with_bias),
    }
    return {0: partial(_scaled_shift, factor="beta"), **rules} if with_bias else rules


LAYERS: dict[str, dict[int, Rule]] = {
    "MmBackward0": _products("self", "mat2"),
    "AddmmBackward0": _products("mat1", "mat2", first_slot=1),
    "BmmBackward0": _products("self", "mat2"),
    "BaddbmmBackward0": _products("batch1", "batch2", first_slot=1),
    "MvBackward0": {1: partial(_vector_product, matrix="self")},
    "ConvolutionBackward0": {1: _kernel, 2: _channel_shift},
    "EmbeddingBackward0": {0: _table},
    "NativeLayerNormBackward0": {1: _layer_norm_gain, 2: _shift},
    "NativeGroupNormBackward0": {1: _group_norm_gain, 2: _channel_shift},
    "NativeBatchNormBackward0": {1: _batch_norm_gain, 2: _channel_shift},
    "CudnnBatchNormBackward0": {1: partial(_batch_norm_gain, eps="epsilon"), 2: _channel_shift},
    "FusedRmsNormBackward0": {1: _rms_norm_gain},
}
"""The rules of each kind of node, by the slot of the operand."""

BROADCASTS: dict[str, dict[int, Rule]] = {
    "AddBackward0": {0: _shift, 1: partial(_scaled_shift, factor="alpha")},
    "SubBackward0": {0: _shift, 1: partial(_scaled_shift, factor="alpha", sign=-1)},
    "MulBackward0": {0: partial(_gain, other="other"), 1: partial(_gain, other="self")},
    "DivBackward0": {0: _numerator},
    "ExpandBackward0": {0: _shift},
    **{
        f"{name}Backward0": {} for name in ("Addcmul", "Where", "Maximum", "Minimum", "PreluKernel")
    },
    "PowBackward1": {},
}
"""The nodes that broadcast their operands against each other, and the rules that they have."""

_RULES = LAYERS | BROADCASTS
_REAL = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def rule_for(node: Node, slot: int, shape: tuple[int, ...], dtype: torch.dtype) -> Rule | None:
    """The rule for an operand of `node`, whose output has this shape and dtype."""
    rule = _RULES.get(kind(node), {}).get(slot)
    if dtype not in _REAL or not math.prod(shape):
        return None
    return None if rule is _table and saved(node, "scale_grad_by_freq") else rule


def activation_slot(node: Node) -> int | None:
    """The slot in which a layer usually takes its input, as opposed to its weights."""
    return {"AddmmBackward0": 1, "BaddbmmBackward0": 1, "EmbeddingBackward0": None}.get(
        kind(node), 0
    )
