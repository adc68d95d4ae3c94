"""Verifying a folder of specs with pytest.

from attnc.testing import spec_tests

test_specs = spec_tests("specs", targets=["triton"])
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

from attnc import targets as registry
from attnc.call import dispatch
from attnc.dsl import parse_file
from attnc.dsl.errors import SpecError
from attnc.dsl.recovery import all_errors


def spec_tests(
    path: str | os.PathLike[str], targets: Sequence[str] = ("triton",), **options: Any
) -> Callable[..., None]:
    """A test function with a case for each block and target, of a file or a folder's `.attn` files.

    `options` go to `attnc.verify.verify`. A wrong file, or a folder with no block, is a failing
    case. A target that needs an absent GPU is built, and its case skipped with "only built".
    """
    root = Path(path).absolute()
    cases = []
    for file in sorted(root.rglob("*.attn")) if root.is_dir() else [root]:
        label = file.relative_to(root if root.is_dir() else root.parent).as_posix()
        try:
            names = parse_file(file).names
        except SpecError:
            cases.append(pytest.param(file, None, None, id=label))
        else:
            pairs = ((name, target) for name in names for target in targets)
            cases += (pytest.param(file, *pair, id="-".join([label, *pair])) for pair in pairs)

    def test(spec: Path, block: str | None, target_name: str | None) -> None:
        if spec.is_dir():
            pytest.fail(f"{spec} holds no `attention` block", pytrace=False)
        try:
            parse_file(spec).variant(block, options.get("overrides") or {})
        except SpecError as error:
            is_here = error.span is not None and error.file == str(spec)
            errors = all_errors(error.span.source, block) if error.span and is_here else []
            failure = "\n".join(map(str, errors or [error]))
        else:
            assert target_name is not None
            failure = _verify(spec, block, target_name, options)
        if failure:
            pytest.fail(failure, pytrace=False)

    cases = cases or [pytest.param(root, None, None, id=root.name)]
    return pytest.mark.parametrize(("spec", "block", "target_name"), cases)(test)


def _verify(spec: Path, block: str | None, target: str, options: dict[str, Any]) -> str:
    """What failed, if anything did."""
    import torch

    from attnc.verify import build, verify

    instead = () if torch.cuda.is_available() else dispatch.built_instead(registry.get(target))
    for architecture in instead:
        overrides = options.get("overrides")
        report = build(spec, block, target=target, architecture=architecture, overrides=overrides)
        if not report.passed:
            return str(report)
    if instead:
        pytest.skip(f"only built, for {' and '.join(instead)}: running needs a GPU")
    report = verify(spec, block, target=target, **options)
    return "" if report.passed else str(report)
