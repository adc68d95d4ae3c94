"""format_1/ has a tuning file that the first release wrote, and the tiles that each entry gave."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from attnc import targets
from attnc.dsl import parse
from attnc.targets.cuda import hopper
from attnc.tune.search import neighbours
from attnc.tuned import store

OLD = Path(__file__).with_name("format_1") / "tuning.json"
SCHEDULES = json.loads(OLD.with_name("schedules.json").read_text())


@pytest.mark.parametrize("number", range(len(SCHEDULES)))
def test_an_entry_gives_the_schedule_that_its_release_ran(number):
    tuning, expected = store.read(OLD)[number], SCHEDULES[number]
    variant, target = parse(tuning.spec).variant(None), targets.get(tuning.target)
    tuned = target.tuned(tuning.settings)
    assert tuning.settings.keys() == target.choices(variant, tuning.architecture).keys()
    assert tuned.sources(variant) != target.sources(variant)
    if tuning.target == "triton":
        assert [[each.rows, each.keys] for each in tuned.schedules(variant)["sm_90"]] == expected
        return
    # The one knob that is gone.
    if expected["parts"] > 1:
        assert expected["turns"]
        expected = expected | {"turns": False}
    found = json.loads(json.dumps(asdict(tuned.schedule(variant).on("sm_90a"))))
    assert found == expected | {"staged_bytes": 0, "is_thin": False, "lags": False}


def test_reading_leaves_the_file_and_a_write_brings_every_entry_to_format_2(tmp_path):
    path = Path(shutil.copy(OLD, tmp_path))
    before = store.read(path)
    assert path.read_bytes() == OLD.read_bytes()
    store.put(path, added := replace(before[0], device="another"))
    written = json.loads(path.read_text())
    assert written["format"] == 2 and store.read(path) == [*before, added]
    assert [each["ratio"] for each in written["tunings"][:-1]] == [1.012] * len(before)


def test_a_search_names_every_knob_and_so_needs_no_default():
    for tuning in store.read(OLD):
        choices = targets.get("cuda").choices(parse(tuning.spec).variant(None), "sm_90a")
        assert {frozenset(each) for _, each in neighbours(choices, {})} == {frozenset(hopper.KNOBS)}
