"""Aggregators by name: the built-in ones, registered ones, and those of installed plugins."""

import difflib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._precision import working
from ._base import Function, GramianAggregator
from ._catalogue import BUILT_IN
from ._foreign import call_on_gramian

Definition = TypeVar("Definition", bound=Callable[..., Any])

_GROUP = "pullback.aggregators"


@dataclass(frozen=True, eq=False)
class Entry:
    """A class or factory to call with the options, or a function to which they are bound."""

    name: str
    definition: Callable[..., Any]
    is_factory: bool
    gramian: bool = False

    def build(self, **options: Any) -> Function:
        self._check_options(options)
        built: Function = self.definition
        if self.is_factory:
            built = self.definition(**options)
        elif options:
            built = partial(built, **options)
        return UserGramian(self.name, built) if self.gramian else built

    def _check_options(self, options: dict[str, Any]) -> None:
        try:
            signature = inspect.signature(self.definition)
        except ValueError:  # Some callables written in C have none.
            return
        positional = () if self.is_factory else (None,)
        try:
            signature.bind_partial(*positional, **options)  # Names a misspelt option first.
            signature.bind(*positional, **options)
        except TypeError as error:
            parameters = list(signature.parameters.values())[len(positional) :]
            names = [p.name for p in parameters if p.kind != p.VAR_POSITIONAL]
            mend = "It takes no options."
            if names:
                mend = f"Its options are {', '.join(names)}: pass them as in "
                mend += f"pullback.aggregators.get({self.name!r}, {names[0]}=...)."
            raise TypeError(f"Cannot build aggregator {self.name!r}: {error}. {mend}") from None


class UserGramian(nn.Module, GramianAggregator):
    """The aggregator of a user's function from Gramian to weights."""

    forward = GramianAggregator.__call__

    def __init__(self, name: str, weighting: Function) -> None:
        super().__init__()
        self._name = name
        self.weighting = weighting

    def _weigh(self, gramian: Tensor, dtype: torch.dtype) -> Tensor:
        return call_on_gramian(self._name, self.weighting, gramian, dtype)

    def _precision(self, dtype: torch.dtype) -> torch.dtype:
        return working(dtype)


_entries = {name.replace("-", ""): Entry(name, build, True) for name, build in BUILT_IN.items()}
# Definitions that map a Gramian to weights, by id, to recognise them when they are passed bare.
_weightings: dict[int, Entry] = {}


def register(name: str, *, gramian: bool = False) -> Callable[[Definition], Definition]:
    """Return a decorator that makes a function or class available under ``name``.

    The function, or an instance of the class, maps a ``[m, n]`` matrix to an ``[n]`` vector. With
    ``gramian=True`` it maps the ``[m, m]`` Gramian to ``[m]`` weights, which lets Jacobians stay
    factored. The options of ``get`` go to the function as keywords, or to the class's constructor.

    >>> @register("shortest-row", gramian=True)
    ... def shortest_row(gramian):
    ...     return torch.eye(len(gramian))[gramian.diagonal().argmin()]
    >>> get("ShortestRow")(torch.tensor([[3.0, 4.0], [1.0, 0.0]]))
    tensor([1., 0.])
    """
    key = _key(name, 'write @register("name") above the definition')

    def decorate(definition: Definition) -> Definition:
        entry = _entry(name, definition, gramian)
        if (owner := _other_owner(key, definition)) is not None:
            raise ValueError(
                f"The aggregator name {name!r} is taken by {owner} (names "
                "ignore case, '-' and '_'): register yours under another name."
            )
        _entries[key] = entry
        if gramian:
            _weightings[id(definition)] = entry
        return definition

    return decorate


def get(name: str, **options: Any) -> Any:
    """Build the aggregator called ``name``: a callable from ``[m, n]`` matrix to ``[n]`` vector.

    Names ignore case, ``-`` and ``_``. Gramian-based aggregators also have a
    ``gramian_weighting``, from the ``[m, m]`` Gramian to ``[m]`` weights.

    >>> get("UPGrad", pref_vector=[1.0, 3.0]).gramian_weighting(torch.eye(2))
    tensor([1., 3.])
    """
    return find(name).build(**options)


def available() -> list[str]:
    """Return the sorted names that ``get`` accepts, without importing any plugin.

    >>> "upgrad" in available()
    True
    """
    names = {key: points[0].name for key, points in _plugins().items()}
    names.update({key: entry.name for key, entry in _entries.items()})
    return sorted(names.values(), key=str.lower)


def find(name: str) -> Entry:
    key = _key(name, 'pass one such as "upgrad"')
    if key in _entries:
        return _entries[key]
    points = _plugins().get(key)
    if not points:
        names = {_normalized(known): known for known in available()}
        close = [repr(names[match]) for match in difflib.get_close_matches(key, names)]
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise ValueError(
            f"Unknown aggregator {name!r}.{hint} Available: {', '.join(names.values())}. "
            "Add your own with pullback.aggregators.register."
        )
    return _load(key, points)


def as_weighting(candidate: object) -> Entry | None:
    """The entry under which ``candidate``, or its class, was registered with ``gramian=True``."""
    return _weightings.get(id(candidate)) or _weightings.get(id(type(candidate)))


def _load(key: str, points: list[metadata.EntryPoint]) -> Entry:
    point, targets = points[0], sorted({point.value for point in points})
    if len(targets) > 1:
        raise ValueError(
            f"Several plugins offer the aggregator {point.name!r} ({', '.join(targets)}): "
            "uninstall all but one, or import the one you want and pass it in place of the name."
        )
    try:
        definition = point.load()
    except Exception as error:
        raise ImportError(
            f"The plugin for aggregator {point.name!r} ({point.value}) failed to load with "
            f"{error!r}: repair or uninstall the package that provides it."
        ) from error
    if key not in _entries:  # Importing the plugin may have registered it.
        _entries[key] = _entry(point.name, definition, as_weighting(definition) is not None)
    return _entries[key]


def _plugins() -> dict[str, list[metadata.EntryPoint]]:
    plugins: dict[str, list[metadata.EntryPoint]] = {}
    for point in metadata.entry_points(group=_GROUP):
        plugins.setdefault(_normalized(point.name), []).append(point)
    return plugins


def _entry(name: str, definition: Any, gramian: bool) -> Entry:
    is_class = isinstance(definition, type)
    if not callable(definition) or (is_class and "__call__" not in dir(definition)):
        raise TypeError(
            f"Aggregator {name!r} must be a function, or a class with a __call__ method, "
            f"but {definition!r} is neither."
        )
    return Entry(name, definition, is_class, gramian)


def _other_owner(key: str, definition: Any) -> str | None:
    """Who holds this name, unless it is an earlier run of ``definition`` or its own package."""
    if key in _entries:
        owner = _origin(_entries[key].definition)
        return None if owner == _origin(definition) else owner
    package = str(getattr(definition, "__module__", "")).partition(".")[0]
    others = [p.value for p in _plugins().get(key, []) if p.module.partition(".")[0] != package]
    return f"the plugin {others[0]}" if others else None


def _origin(definition: Any) -> str:
    """Where something was defined: the same for a notebook cell that runs again."""
    qualname = getattr(definition, "__qualname__", "<lambda>")
    return repr(definition) if "<lambda>" in qualname else f"{definition.__module__}.{qualname}"


def _key(name: str, mend: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"An aggregator's name is a string, not a {type(name).__name__}: {mend}.")
    if not _normalized(name):
        raise ValueError(f"An aggregator's name cannot be {name!r}: {mend}.")
    return _normalized(name)


@cache
def _normalized(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
