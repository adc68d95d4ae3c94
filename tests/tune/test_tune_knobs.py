"""The Triton target's knobs."""

import pytest
import torch

from attnc import TargetError, dsl
from attnc.specs import bundled
from attnc.targets.base import TileShape
from attnc.targets.triton import TARGET
from attnc.tuned.settings import defaults_of


def variant(name, **overrides):
    return dsl.parse_file(bundled()[name]).variant(name, overrides)


def test_the_first_choices_are_the_untuned_schedule():
    others = [variant("llama3", dtype="f32"), variant("deepseek_v3_mla", dtype="f32")]
    for each in [*map(variant, bundled()), *others]:
        for architecture in "sm_90", "sm_80", "gfx942":
            choices = TARGET.choices(each, architecture)
            assert choices and all(len(set(v)) == len(v) > 1 for v in choices.values())
            tuned = TARGET.tuned(defaults_of(choices))
            assert tuned.schedules(each)[architecture] == TARGET.schedules(each)[architecture]


@pytest.mark.triton
def test_settings_reach_the_source_of_each_device_that_can_hold_them():
    llama3 = variant("llama3")
    tuned = TARGET.tuned({"tall_keys": 128, "tall_stages": 2, "short_waves": 2})
    source = tuned.sources(llama3)["llama3.py"]
    assert "Tiling(128, 128, warps=8, stages=2, resident=1, waves=1, least_keys=512)," in source
    assert "Tiling(16, 64, warps=2, stages=2, resident=2, waves=2, least_keys=128)," in source
    assert tuned.name == "triton" and source != TARGET.sources(llama3)["llama3.py"]
    assert tuned.tile_shapes(llama3, torch.device("cpu"))[1] == TileShape(128, 128)
    assert tuned.schedules(llama3)["gfx942"] == TARGET.schedules(llama3)["gfx942"]
    with pytest.raises(TargetError, match="bytes of shared memory for `llama3`, of 65536"):
        tuned.build(llama3, "gfx942")


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama3", {"tiles": 2}, "no knob `tiles` for `llama3`; it has `tall_keys`"),
        ("deepseek_v32_sparse", {"tall_keys": 64}, "no knob `tall_keys`"),
        ("llama3", {"short_keys": 48}, "`short_keys` cannot be 48"),
        ("llama3", {"tall_warps": 4, "tall_warp_rows": 2}, "rows, not 8"),
        ("deepseek_v3_mla", {"short_keys": 256}, "bytes of shared memory"),
    ],
)
def test_settings_that_do_not_fit_are_refused(name, settings, message):
    tuned = TARGET.tuned(settings)
    with pytest.raises(TargetError, match=message):
        tuned.sources(variant(name))
    with pytest.raises(TargetError, match=message):
        tuned.kernels(variant(name), torch.device("cpu"))


def test_an_indexer_has_no_knobs():
    indexer = dsl.parse("indexer i { heads = 4; head_dim = 16; top = 8 }").variant(None)
    assert TARGET.choices(indexer, "sm_90") == {}


@pytest.mark.parametrize(
    ("own", "shared_bytes", "expected"),
    [("sm_90", 232448, "sm_90"), ("sm_100", 232448, "sm_100"), ("sm_86", 101376, "sm_89")],
)
def test_a_device_goes_by_the_class_whose_tiles_it_takes(monkeypatch, own, shared_bytes, expected):
    from attnc.targets.triton import runtime

    monkeypatch.setattr(runtime, "shared_bytes", lambda on: shared_bytes)
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda on: divmod(int(own.removeprefix("sm_")), 10)
    )
    assert TARGET.architecture(torch.device("cuda", 0)) == expected
