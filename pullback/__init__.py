"""Compose, check and run PyTorch backward passes."""

import importlib as _importlib
import typing as _typing

from . import aggregators, linalg, transforms
from ._recipes import backward, mtl_backward, vae_backward

__all__ = [
    "aggregators",
    "backward",
    "estimators",
    "linalg",
    "mtl_backward",
    "transforms",
    "vae_backward",
]

# The estimators are a third of the package, so they load on first use.
if _typing.TYPE_CHECKING:
    from . import estimators
else:

    def __getattr__(name: str) -> object:
        if name == "estimators":
            return _importlib.import_module(".estimators", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
