"""How our aggregators store their state between calls."""

from typing import Any

from torch import Tensor, nn

from ._options import FixedOptions

# Every later release must load every earlier version.
_VERSION = 1


class Stateful(nn.Module, FixedOptions):
    """Has the ``state_dict`` ``{"_extra_state": {version, method, steps, tensors}}``.

    ``steps`` counts the calls since the state began, and ``tensors`` is empty before the first.
    """

    _method: str

    def __init__(self) -> None:
        super().__init__()
        self._steps = 0
        self._tensors: dict[str, Tensor] = {}

    def reset(self) -> None:
        """Forget every earlier call."""
        self._restore(0, {})

    def get_extra_state(self) -> dict[str, Any]:
        tensors = {name: tensor.clone() for name, tensor in self._tensors.items()}
        return {
            "version": _VERSION,
            "method": self._method,
            "steps": self._steps,
            "tensors": tensors,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state["version"] != _VERSION:
            raise ValueError(
                f"This aggregator state has version {state['version']}, but this release reads "
                f"version {_VERSION}: upgrade pullback."
            )
        if state["method"] != self._method:
            raise ValueError(
                f"This state was saved by {state['method']!r}, not {self._method!r}: load it into "
                f"pullback.aggregators.get({state['method']!r})."
            )
        self._restore(state["steps"], {name: t.clone() for name, t in state["tensors"].items()})

    def _restore(self, steps: int, tensors: dict[str, Tensor]) -> None:
        self._steps = steps
        self._tensors = tensors
