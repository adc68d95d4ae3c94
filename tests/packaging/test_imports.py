"""Imports run one way: api -> targets -> codegen -> dsl."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MAY_IMPORT = {
    "dsl": {"dsl"},
    "specs": {"specs", "dsl"},
    "templates": {"templates"},
    "codegen": {"codegen", "dsl", "templates"},
    "targets": {"targets", "codegen", "dsl", "templates"},
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which package-dir would break"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def folders_imported_by(path):
    names = [f"{name}.".split(".") for name in imported_names(path)]
    return {parts[1] if parts[1] in MAY_IMPORT else "api" for parts in names if parts[0] == "attnc"}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_beneath_it(folder):
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    upward = {str(path): folders_imported_by(path) - MAY_IMPORT[folder] for path in files}
    assert {path: folders for path, folders in upward.items() if folders} == {}


def test_the_check_sees_every_form_of_import(tmp_path):
    path = tmp_path / "module.py"
    path.write_text("import attnc\nfrom attnc import codegen\ndef f():\n  import attnc.dsl.ir\n")
    assert folders_imported_by(path) == {"api", "codegen", "dsl"}
