"""Triton's kernels fit each device, by the compiler's own count, and are right at any size."""

import importlib
import sys

import pytest
import torch

from attnc import TargetError, dsl, targets
from attnc.specs import bundled_blocks
from attnc.targets.triton import TARGET, TritonTarget, runtime, schedule
from support.calls import SINK, Kit

pytestmark = pytest.mark.triton

# From the vendors' tables: the most shared memory that one block may use.
LIMITS = {
    "sm_80": 163 << 10,
    "sm_86": 99 << 10,
    "sm_89": 99 << 10,
    "sm_90": 227 << 10,
    "sm_100": 227 << 10,
    "sm_120": 99 << 10,
    "gfx942": 64 << 10,
    "gfx950": 160 << 10,
}
CHEAP = [("gemma2_global", "sm_89"), ("deepseek_v4_picked", "gfx950")]


def variant(name, **overrides):
    return dsl.parse_file(bundled_blocks()[name]).variant(name, overrides)


def one_of_each_shape():
    shapes = {}
    for each in map(variant, bundled_blocks()):
        kind = each.latent, each.keys is None, each.is_indexer
        shapes.setdefault((each.head_dim, each.value_dim, *kind), each.name)
    return list(shapes.values())


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        pytest.param(name, each, marks=() if (name, each) in CHEAP else pytest.mark.exhaustive)
        for name in one_of_each_shape()
        for each in LIMITS
    ],
)
def test_every_bundled_head_size_fits_every_device(name, architecture):
    built = TARGET.build(variant(name), architecture)
    assert 0 < max(binary.shared_bytes for binary in built) <= LIMITS[architecture]


@pytest.mark.compiles
def test_an_indexer_fits_however_wrong_the_estimate_is(monkeypatch):
    monkeypatch.setattr(schedule, "shared_needed", lambda *_: 1)
    sums, _, _ = TARGET.build(variant("deepseek_v32_index", head_dim=256), "sm_89")
    assert sums.shared_bytes <= LIMITS["sm_89"]


@pytest.mark.compiles
def test_tuned_tiles_are_refused_and_not_made_smaller(monkeypatch):
    gemma, on = variant("gemma2_global"), torch.device("cuda", 0)
    # The estimate lets these through. Only the tall tiles are too large, by default as well.
    assert TARGET.tuned({"short_waves": 2}).build(gemma, "sm_89")
    tuned = TARGET.tuned({"tall_warps": 4, "tall_warp_rows": 32})
    message = r"128 rows and 32 keys in 2 stages, `_attend` needs \d+ bytes of shared memory"
    with pytest.raises(TargetError, match=message):
        tuned.build(gemma, "sm_89")
    monkeypatch.setattr(runtime, "shared_bytes", lambda on: LIMITS["sm_89"])
    monkeypatch.setattr(runtime, "architecture", lambda on: "sm_89")
    with pytest.raises(TargetError, match=message):
        tuned.kernels(gemma, on)


class Cramped(TritonTarget):
    """Its compiler finds that no tile of more than `rows` by 16 fits."""

    def __init__(self, rows):
        self.rows = rows

    def sources(self, variant):
        ((name, text),) = super().sources(variant).items()
        return {name: text + CRAMPED.format(rows=self.rows)}


CRAMPED = """
class Kernel(Kernel):
    def __init__(self, function, gpu, constants=None, *rest, **options):
        sizes = constants or dict()
        rows = sizes.get("TILE_ROWS", sizes.get("TILE_TOKENS", 0) * sizes.get("TILE_HEADS", 0))
        if rows and (rows > {rows} or sizes["TILE_KEYS"] > 16):
            raise TooLarge("it is cramped")
        super().__init__(function, gpu, constants, *rest, **options)
"""


def test_smaller_tiles_serve_the_same_plan(device):
    kit = Kit(Cramped(16), device)
    op = kit.op(SINK, heads=24, kv_heads=1, head_dim=16, mask="window(20)")
    call = kit.call(op, [1, 5, 2], [40, 37, 2], padding=1, sinks=kit.normal(24))
    call.check(plan=call.plan())
    call.check(splits=2)


def test_smaller_tiles_share_the_heads_of_a_listing_token(device):
    kit = Kit(Cramped(16), device)
    op = kit.op("input picks: i32[tokens, 3]", heads=40, kv_heads=1, head_dim=16, keys="picks")
    kit.call(op, [2], [30], picks=kit.ints([[0, 17, 5], [29, -1, 3]])).check()


def test_an_indexer_picks_the_same_with_smaller_tiles(device):
    kit = Kit(Cramped(32), device)
    op = kit.op(kind="indexer", heads=24, head_dim=16, top=5, mask="window(40) or first(3)")
    kit.call(op, [3, 1], [90, 20]).check_index()


def test_what_no_tile_can_hold_is_refused(device):
    kit = Kit(Cramped(8), device)
    with pytest.raises(TargetError, match="16 keys in 1 stages, it is cramped; use narrower heads"):
        kit.call(kit.op(head_dim=16), [1], [1]).run()


@pytest.mark.compiles
def test_a_gpu_needs_no_private_name_of_the_interpreter(monkeypatch):
    monkeypatch.delattr("triton.runtime.interpreter._patch_lang")
    for name in "runtime", "interpreter":
        monkeypatch.delitem(sys.modules, f"attnc.targets.triton.{name}", raising=False)
        monkeypatch.delattr(targets.triton, name, raising=False)
    fresh = importlib.import_module("attnc.targets.triton.runtime")
    monkeypatch.setattr(fresh, "shared_bytes", lambda on: LIMITS["sm_90"])
    assert TARGET.shared_kernels(torch.device("cuda", 0)).merge_states
    assert TARGET.build(None, "sm_90")
