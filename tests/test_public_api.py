"""What users may rely on for good. `python -m tests.test_public_api` prints today's list."""

import ast
import importlib.util
import inspect
import subprocess
import sys
from pathlib import Path

import networkx
import pytest

AREAS = ["", ".aggregators", ".transforms", ".linalg", ".estimators"]
NOT_BUILT_BY_USERS = {"Site"}
ROOT = Path(__file__).parents[1]


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def members(name, kind):
    """The public members that this library defines. Each is listed where it first appears."""
    inherited = {m for base in kind.__mro__[1:] if base.__name__[0] != "_" for m in dir(base)}
    for member in sorted(set(dir(kind)) - inherited):
        if member[0] != "_":
            value = getattr(kind, member)
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def public_api():
    for area in AREAS:
        module = importlib.import_module(f"pullback{area}")
        for short in sorted(module.__all__):
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if inspect.isclass(value):
                own = inspect.isfunction(value.__init__) and short not in NOT_BUILT_BY_USERS
                own = own and not value.__init__.__module__.startswith("torch.")
                yield name + (signature(value.__init__) if own else "")
                yield from members(name, value)
            else:
                yield name + (signature(value) if callable(value) else "")


def test_names_and_signatures_are_the_pinned_ones():
    pinned = (ROOT / "tests" / "public_api.txt").read_text(encoding="utf-8").splitlines()
    assert list(public_api()) == pinned


def test_importing_loads_nothing_heavy():
    heavy = {"matplotlib", "networkx", "numba", "scipy", "sympy", "torchjd", "triton"}
    program = (
        "import sys, torch; before = set(sys.modules); import pullback; "
        "assert 'pullback.estimators' not in sys.modules and 'estimators' in dir(pullback); "
        "assert pullback.estimators.ARM and not hasattr(pullback, 'estimator'); "
        "print(*set(sys.modules) - before)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert "pullback" in done.stdout.split(), done.stderr
    assert heavy.isdisjoint(done.stdout.split())


@pytest.fixture(scope="module")
def imports():
    """Which module imports which at run time, inside functions too."""
    graph = networkx.DiGraph()
    for path in (ROOT / "pullback").rglob("*.py"):
        package = ".".join(path.relative_to(ROOT).parent.parts)
        name = package if path.stem == "__init__" else f"{package}.{path.stem}"
        pending = [ast.parse(path.read_text(encoding="utf-8"))]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.ImportFrom) and node.level:
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                targets = [base] if node.module else [f"{base}.{a.name}" for a in node.names]
                graph.add_edges_from((name, target) for target in targets)
            elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
                pending += ast.iter_child_nodes(node)
    return graph


def test_there_are_no_import_circles(imports):
    assert list(networkx.simple_cycles(imports)) == []


def test_imports_between_areas_run_one_way(imports):
    pairs = {tuple(name.split(".")[1] for name in edge) for edge in imports.edges if "." in edge[0]}
    assert {(user, used) for user, used in pairs if used not in (user, "_precision")} == {
        ("_recipes", "transforms"),
        ("linalg", "transforms"),
        ("estimators", "transforms"),
        ("transforms", "aggregators"),
    }


if __name__ == "__main__":
    print(*public_api(), sep="\n")
