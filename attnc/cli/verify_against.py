"""`attnc verify --against`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.text import Text

from attnc.cli.output import console, finish
from attnc.cli.selection import Selected
from attnc.dsl.errors import AttncError


def verify_against(selected: Sequence[Selected], file: str, seed: int, as_json: bool) -> None:
    from attnc.verify.against import compare
    from attnc.verify.own_code import OwnCode

    outcomes, errors = [], []
    try:
        code = OwnCode(file)
        for each in selected:
            outcomes.append(compare(each.variant, code, seed))
    except AttncError as error:
        errors.append(error)
    screen = console()
    for outcome in () if as_json else outcomes:
        verdict = Text("FAIL", "bold red") if outcome.difference else Text("ok  ", "green")
        what = f"{' and '.join(outcome.functions)} of {code.path}"
        screen.print(verdict + f"  {outcome.variant}  {what}, at {', '.join(outcome.lengths)}")
        for note in outcome.notes:
            screen.print(Text(f"      {note}", "dim"))
        if outcome.difference:
            screen.print(Text(f"      {_sentence(outcome.difference)}"))
    passed = not errors and not any(outcome.difference for outcome in outcomes)
    reports = [{"passed": not outcome.difference, **asdict(outcome)} for outcome in outcomes]
    finish(as_json, errors, passed=passed, reports=reports)


def _sentence(found: dict[str, Any]) -> str:
    names = ["r", "h", "q", "k"] + ["q_idx"] * (found["q_idx"] != found["q"])
    place = ", ".join(f"{name} = {found[name]}" for name in names)
    if found["what"] != "visible":
        return f"at {place}, {found['what']} is {found['spec']}, and {found['file']} in the file"
    ours, theirs = ("sees", "hides") if found["spec"] else ("hides", "sees")
    return f"at {place}, the spec {ours} the key, and the file {theirs} it"
