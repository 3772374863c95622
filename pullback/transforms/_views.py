"""A pipeline as a graph and as a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from ._drawing import Arrow, Box, Drawing
from ._keys import KeySet, Names, known_names, label, names_of, union
from ._ordered_set import OrderedSet
from ._steps import INPUT, Signature, Step, check, signature_of
from ._values import Jacobians, kind_name

if TYPE_CHECKING:
    import networkx

_MOST_ITEMS = 3


def _signatures(steps: Sequence[Step]) -> list[Signature]:
    """Checks a pipeline on the keys that its first stages ask for."""
    sees_input, needed = {INPUT}, []
    for index, (stage, sources) in enumerate(steps):
        if sees_input.intersection(sources):
            keys = stage._needed_keys()
            if keys is None:
                sees_input.add(index)
            else:
                needed.append(keys)
    return check(steps, signature_of(union(needed)))


def stage_graph(steps: Sequence[Step]) -> networkx.DiGraph:
    import networkx  # Imported here, since it would add a tenth to the time of importing torch.

    signatures = _signatures(steps)
    graph = networkx.DiGraph()
    for index, (stage, sources) in enumerate(steps):
        keys, kind, *_ = signatures[index]
        graph.add_node(index, label=stage._caption(), transform=stage, keys=keys, kind=kind)
        for source in sources:
            if source != INPUT:
                graph.add_edge(
                    source, index, keys=signatures[source].keys, kind=signatures[source].kind
                )
    return graph


def _names(
    signatures: Sequence[Signature], source: nn.Module | Mapping[str, Tensor] | None
) -> Names:
    """Those that the user gives, or else those of the modules that were passed as keys."""
    keys = union(signature.keys for signature in signatures)
    known = dict(known_names(keys))
    if len(set(known.values())) < len(known):  # Modules of one class are told apart by number.
        for number, owner in enumerate(keys._owners, 1):
            prefix = f"{type(owner).__name__}{number}"
            known |= {key: f"{prefix}.{name}" for key, name in names_of(owner).items()}
    return {**known, **(names_of(source) if source is not None else {})}


def drawing(steps: Sequence[Step], source: nn.Module | Mapping[str, Tensor] | None) -> Drawing:
    """Pullbacks are orange, and Jacobians travel along dashed arrows.

    Only what changes is written: a box lists the keys that it gives, and its arrows name the kind.
    """
    signatures = _signatures(steps)
    names = _names(signatures, source)
    boxes, arrows = [], []
    for index, (stage, sources) in enumerate(steps):
        keys, kind, *_ = signatures[index]
        lines = [stage._caption()]
        if keys and any(signatures[start].keys != keys for start in sources):
            lines.append(_brief(keys, names))
        boxes.append(Box("\n".join(lines), int(stage._path_role == "pulls")))
        is_new = sources == (INPUT,) or any(signatures[s].kind is not kind for s in sources)
        caption = kind_name(kind) if keys and kind and is_new else ""
        readers = (end for end, step in enumerate(steps) if index in step.sources)
        arrows += [Arrow(index, end, caption, kind is Jacobians) for end in readers]
    return Drawing(boxes, arrows)


def _brief(keys: KeySet, names: Names) -> str:
    """`encoder.*` stands for all the parameters of a module. Keys with no name are counted."""
    outside = {prefix for key in names if key not in keys for prefix in _prefixes(names[key])}
    groups: dict[str, list[Tensor]] = {}
    for key in keys:
        if key in names:
            whole = (f"{prefix}.*" for prefix in _prefixes(names[key]) if prefix not in outside)
            groups.setdefault(next(whole, names[key]), []).append(key)
        else:
            sort = "parameters" if key.is_leaf and key.requires_grad else "tensors"
            groups.setdefault("scalars" if sort == "tensors" and not key.ndim else sort, []).append(
                key
            )
    items = [_item(title, group, names) for title, group in groups.items()]
    more = sum(map(len, [*groups.values()][_MOST_ITEMS:]))
    return ", ".join(items[:_MOST_ITEMS]) + f" and {more} more" * (more > 0)


def _item(title: str, group: Sequence[Tensor], names: Names) -> str:
    first = group[0]
    if len(group) > 1:
        return title if first in names else f"{len(group)} {title}"
    name = names.get(first, title.removesuffix("s"))
    return f"{name} {list(first.shape)}" if first.ndim else name


def _prefixes(name: str) -> list[str]:
    return [name[:index] for index, character in enumerate(name) if character == "."]


def explanation(steps: Sequence[Step], source: nn.Module | Mapping[str, Tensor] | None) -> str:
    signatures = _signatures(steps)
    names = _names(signatures, source)
    diagonal: list[KeySet] = [OrderedSet()] * len(signatures)
    stages, details = [("#", "stage", "after", "gives", "keys")], []
    for index, (stage, sources) in enumerate(steps):
        keys, kind, *_ = signatures[index]
        gives = "nothing" if not keys else kind_name(kind) if kind else "either kind"
        after = ", ".join("input" if source == INPUT else str(source + 1) for source in sources)
        stages.append((str(index + 1), stage._caption(), after, gives, _brief(keys, names)))

        before = union(diagonal[source] for source in sources)
        diagonal[index] = stage._diagonal_after(before)
        notes, title = stage._stage_notes(before), f"{index + 1}. {stage._caption()}"
        if isinstance(notes, str):
            details += [f"{title}: {notes}"] if notes else []
        elif notes:
            rows = [("", label(key, names), note) for key, note in notes.items()]
            details.append(f"{title}:\n{_table(rows)}")
    return "\n\n".join([_table(stages), "\n".join(details)]).rstrip()


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
