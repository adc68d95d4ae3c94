"""Imports run one way: down the layers, and never in a circle. Those inside functions count."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "attnc"
# Lowest first. Those on one line know nothing of each other.
LAYERS = [
    "lazy dsl templates",
    "specs codegen",
    "targets workers",
    "tuned mods",
    "call torch_ops",
    "compat parallel integrations proof",
    "verify configs",
    "explain testing bench",
    "tune editor",
    "cli",
    "__main__",
]
RANKS = {name: rank for rank, line in enumerate(LAYERS) for name in line.split()}
# The call path records a traced call as one of the operators, which then make an eager one.
ONE_LAYER = {"torch_ops": "call"}


def modules(root):
    """By dotted name. The walk follows the package's links."""
    found = {}
    for top in sorted(root.iterdir()):
        for path in sorted(top.rglob("*.py")) if top.is_dir() else [top] * (top.suffix == ".py"):
            parts = path.relative_to(root).with_suffix("").parts
            found[".".join(("attnc", *parts)).removesuffix(".__init__")] = path
    return found


def imports(root):
    """For each module, those of the package that it names."""
    paths = modules(root)

    def named(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                whole = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in paths else node.module for name in whole)

    return {name: set(named(path)) & set(paths) - {name} for name, path in paths.items()}


def upward(graph):
    def layer(module):
        top = f"{module}.".split(".")[1]
        return ONE_LAYER.get(top, top)

    return {
        (module, other)
        for module, others in graph.items()
        for other in others
        if layer(module) not in ("", layer(other))
        and RANKS.get(layer(other), len(LAYERS)) >= RANKS[layer(module)]
    }


def test_no_import_runs_up_the_layers():
    graph = imports(PACKAGE)
    assert "attnc.codegen.abi" in graph["attnc.call.checks"]
    assert upward(graph) == set()


def test_no_imports_form_a_circle():
    assert "attnc.cli" in TopologicalSorter(imports(PACKAGE)).static_order()


def test_both_checks_see_an_import_inside_a_function(tmp_path):
    for folder, text in (
        ("dsl", "def f():\n  import attnc.cli.a"),
        ("cli", "from attnc.dsl import a"),
    ):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.py").write_text(text)
    assert upward(imports(tmp_path)) == {("attnc.dsl.a", "attnc.cli.a")}
    with pytest.raises(CycleError):
        TopologicalSorter(imports(tmp_path)).prepare()
