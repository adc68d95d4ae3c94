"""One mixed batch for each bundled variant. `make test-all` runs all of `attnc verify`'s cases."""

import ast
import sys

import pytest

from attnc import targets
from attnc.specs import bundled
from attnc.verify import verify
from attnc.verify.analysis import constants
from support.pallas import bundled_op


@pytest.mark.parametrize("name", bundled())
def test_a_bundled_variant_is_right_on_a_mixed_batch(name):
    variant = bundled_op(name).variant
    # Past the longest window or chunk, and across the edges of tiles.
    far = max([130, *constants(variant)]) + 2
    lengths = f"1:{far + 140},0:9,4:{far},19:150,1:0" if variant.keys is None else "1:300,2:70"
    case = f"{lengths}/padding=1/kv_heads={min(variant.kv_heads, 2)}"
    report = verify(name, target="pallas", case=case)
    assert report.passed, report


@pytest.mark.parametrize("name", bundled())
def test_a_generated_module_imports_only_jax(name):
    (source,) = targets.get("pallas").sources(bundled_op(name).variant).values()
    nodes = list(ast.walk(ast.parse(source)))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"jax"}
