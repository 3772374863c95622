"""Runs the checked steps of a pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ._errors import RequirementError, warn
from ._keys import KeySet, describe
from ._steps import INPUT, Signature, Step, common_signature, require_kind
from ._values import Values, as_values, kind_name

if TYPE_CHECKING:
    from ._base import Transform


def execute(steps: Sequence[Step], signatures: Sequence[Signature], start: Values) -> Values:
    """The result of the last step. Each other one is let go of once it has been read."""
    last_reader = {source: index for index, step in enumerate(steps) for source in step.sources}
    results = {INPUT: start}
    for index, (stage, sources) in enumerate(steps):
        given = [results[source] for source in sources]
        _require_actual_kinds(stage, [signatures[source] for source in sources], given)
        for source in sources:
            if last_reader[source] == index:
                results.pop(source, None)
        results[index] = stage._values_after(given, signatures[index].keys)
    return results[len(steps) - 1]


def _require_actual_kinds(
    stage: Transform, expected: Sequence[Signature], given: Sequence[Values]
) -> None:
    """A user's stage that declares no kind may give either, which shows only once it has run."""
    if any(signature.undeclared for signature in expected):
        actual = [
            Signature(keys, type(value), undeclared._caption() if undeclared else origin)
            for (keys, _, origin, undeclared), value in zip(expected, given, strict=True)
        ]
        for signature in actual:
            require_kind(stage, signature)
        common_signature(stage, actual)


def apply_foreign(stage: Transform, given: Values, keys: KeySet) -> Values:
    """Calls a user's `apply`, and holds it to what its `check_keys` and `gives` promised."""
    returned = stage.apply(given._lend())
    try:
        result = as_values(returned)
    except (RequirementError, TypeError) as error:
        raise type(error)(f"{stage._caption()}.apply returned a bad value. {error}") from None
    if len(result) != len(keys) or not all(key in result for key in keys):
        missing = describe([key for key in keys if key not in result], keys) or "none"
        extra = describe([key for key in result if key not in keys], keys) or "none"
        raise RequirementError(
            f"{stage._caption()}.apply gave other keys than its check_keys said (missing: "
            f"{missing}; extra: {extra}): make the two agree."
        )
    if result and stage.gives and not isinstance(result, stage.gives):
        raise RequirementError(
            f"{stage._caption()} declares that it gives {kind_name(stage.gives)}, but its apply "
            f"gave {kind_name(type(result))}: mend `gives`, or the shapes that it returns."
        )

    entries = {key: result._entries[key] for key in keys}
    joined_inside = result._seeds and not given._seeds  # Other ranks may reach any key.
    for key in () if joined_inside else keys:
        if key in given and given._entries[key] is None and entries[key] is not None:
            if result[key].nan_to_num(0, 0, 0).any():
                warn(
                    f"{stage._caption()} gave a value to {describe([key], keys)}, which no "
                    "objective reaches, so the value is dropped and .grad stays as it is. Leave "
                    "that key out, or give it its value in a branch of Add."
                )
            entries[key] = None
    return result._with(entries)
