"""A generated module stands alone."""

import ast
import sys

import pytest

from attnc import targets
from attnc.specs import bundled_blocks
from support.pallas import bundled_op


@pytest.mark.parametrize("name", bundled_blocks())
def test_a_generated_module_imports_only_jax(name):
    (source,) = targets.get("pallas").sources(bundled_op(name).variant).values()
    nodes = list(ast.walk(ast.parse(source)))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"jax"}
