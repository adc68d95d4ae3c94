"""`attnc explain`."""

import json
import re
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from attnc import dsl, targets
from attnc.cli import app
from attnc.codegen.program import lower
from attnc.explain.advice import advice
from attnc.explain.formulas import formulas
from attnc.explain.survey import Cell, survey, telling_length
from attnc.specs import bundled
from attnc.targets.base import TileShape
from attnc.verify.case import Request
from attnc.verify.suite import CPU, DEVICE, make_cases

ROOT = Path(__file__).parents[2]


def variant(statements):
    return dsl.parse(f"attention a {{ heads = 1; head_dim = 8\n{statements} }}").variant()


def explain(*words):
    return CliRunner().invoke(app, ["explain", *map(str, words)])


def test_tiles_and_waste_are_counted():
    """Four by four tiles of 16: a diagonal of masked tiles, each a little over half visible."""
    tiles = survey(lower(variant("mask = causal")), Request(64, 64), TileShape(16, 16))
    assert (tiles.skipped, tiles.unmasked, tiles.masked) == (6, 6, 4)
    assert (tiles.visible_pairs, tiles.computed_pairs) == (64 * 65 // 2, 10 * 256)
    assert (np.isin(tiles.cells, [Cell.UNMASKED, Cell.MASKED]) == np.tri(64)).all()


def test_a_tile_test_shows_as_skipped_tiles():
    tiles = survey(lower(variant("mask = k // 32 % 2 == 0")), Request(5, 128), TileShape(16, 16))
    assert (tiles.skipped, tiles.unmasked, tiles.masked, tiles.wasted) == (4, 4, 0, 0)


@pytest.mark.parametrize(("align", "unmasked", "masked"), [(0, 1, 2), (4, 1, 2), (1, 2, 0)])
def test_a_moved_origin_moves_the_tiles(align, unmasked, masked):
    """The row sees keys 69 to 100."""
    window = lower(variant("mask = window(32)"))
    tiles = survey(window, Request(1, 101), TileShape(16, 16, align))
    assert (tiles.unmasked, tiles.masked, tiles.visible_pairs) == (unmasked, masked, 32)
    assert np.flatnonzero(tiles.cells[0])[0] == {0: 64, 4: 68, 1: 69}[align]


def test_tiles_of_one_head_skip_what_only_other_heads_see():
    spec = "attention a { heads = 2; kv_heads = 1; head_dim = 8; mask = k // 16 % 2 == h }"
    by_head, tile = lower(dsl.parse(spec).variant()), TileShape(16, 16, one_head_from=32)
    shared, apart = (survey(by_head, Request(tokens, 64), tile) for tokens in (31, 32))
    assert (shared.skipped, shared.unmasked, shared.masked, shared.wasted) == (0, 0, 16, 0.5)
    assert (apart.skipped, apart.unmasked, apart.masked, apart.wasted) == (8, 8, 0, 0)
    assert (apart.cells == (np.arange(64) // 16 % 2 == 0)).all()


def test_a_block_test_lets_in_a_tile_whose_terms_hold_for_different_rows():
    """Of queries 0 to 31, the first 16 pass one term, and the others the other."""
    both = lower(variant("mask = (q // 16 + k // 16) % 2 == 0 and (q + 16 ^ k // 64) >= 32"))
    whole, by_blocks = (
        survey(both, Request(32, 32), TileShape(32, 16, by_blocks=on)) for on in (False, True)
    )
    assert (whole.skipped, by_blocks.skipped) == (1, 0)
    assert whole.visible_pairs == by_blocks.visible_pairs == 16 * 16


@pytest.mark.parametrize("name", ["gpt_oss_local", "streaming", "block_sparse", "nsa_selected"])
def test_cudas_tiles_are_described_as_its_source_has_them(name):
    spec, cuda = dsl.parse_file(bundled()[name]).variant(name), targets.get("cuda")
    source, shapes = cuda.sources(spec)[f"{name}.cu"], cuda.schedules(spec)["sm_90a"]
    tall = shapes[-1]
    align = int(re.search(rf"ROWS = {tall.rows}, TILE_KEYS = {tall.keys}, \w+ = (\d+)", source)[1])
    moves = "origin()" in source
    assert tall.align == (align if moves else 0)
    if "WalkOf<SHORT_ROWS, TEAM_KEYS, 1>" in source:
        assert (shapes[0].rows, shapes[0].align) == (16, int(moves))
    apart = "TILE_ROWS * 2 <= listed_tokens" in source
    assert tall.one_head_from == 2 * tall.rows * apart
    assert apart == ("row_step" in source) == (name == "block_sparse")
    assert tall.by_blocks == ("next_by_blocks" in source)


def test_an_architecture_stands_for_the_tile_that_the_request_gets():
    def explained(*words):
        return explain("--tile", "sm_90a", "--context", 1000, *words).stdout

    (decode,) = json.loads(explained("gpt_oss_local", "--tokens", 1, "--json"))["variants"]
    assert (decode["tile"]["rows"], decode["tile"]["align"]) == (16, 1)
    assert (decode["tiles"]["masked"], decode["tiles"]["wasted"]) == (0, 0)
    assert "rounded down to a multiple of" in explained("gpt_oss_local").splitlines()[0]
    first, *rest = explained("block_sparse").splitlines()
    assert "one head to a tile" in first and any("256 tokens or more" in line for line in rest)


def test_tiles_of_one_head_are_verified_beside_shared_ones():
    tiles = [TileShape(16, 32), TileShape(128, 64, one_head_from=256)]
    cases = make_cases(variant("mask = causal"), tiles, DEVICE, seed=0, drop_heads=False)
    assert any({3, 255, 256, 259} <= {r.q_len for r in case.requests} for case in cases)


@pytest.mark.parametrize(
    "mask",
    [
        "window(100) or first(4)",
        "chunk(64)",
        "chunk(48)",
        "abs(q - k) <= 64",
        "3 * k < q and h < 1",
        "(causal if full[t] else window(100) or first(4)); input full: bool[tokens]",
    ],
)
def test_the_formulas_are_a_spec_that_means_the_same(mask):
    lets, parts = [], []
    for line in formulas(variant(f"mask = {mask}"))["may"]:
        (lets if line.startswith("where") else parts).append(line.replace("where", "let"))
    rewritten = variant("\n".join([*mask.split(";")[1:], *lets, "mask = " + " or ".join(parts)]))
    seen = (
        np.isin(survey(lower(v), Request(300, 300), TileShape(8, 16)).cells, [1, 2])
        for v in (variant(f"mask = {mask}"), rewritten)
    )
    assert np.array_equal(*seen)


def test_a_flag_splits_the_formulas_into_cases():
    duo = variant("input full: bool[kv_heads]; mask = causal if full[g] else window(256)")
    assert formulas(duo)["may"] == [
        "full[g] and 0 <= k < q + 1",
        "not full[g] and q - 255 <= k < q + 1",
    ]


def test_a_mask_that_counts_blocks_is_shown_and_verified_past_its_count():
    blocks = variant("mask = causal and q // 256 - k // 256 < 5")
    assert telling_length(blocks) == 4 * 5 * 256
    cases = make_cases(blocks, [TileShape(64, 64)], CPU, seed=0, drop_heads=False)
    assert any(case.data == "edges" and Request(4, 5 * 256 + 2) in case.requests for case in cases)


@pytest.mark.parametrize(
    ("statements", "term", "remedy"),
    [
        ("mask = causal and (q - k) % 2 == 0", "%", "whole runs"),
        ("mask = k // 128 % 4 == 0", "%", "suits a prefill"),
        ("mask = (k // 128 ^ k) == 0", "^", "whole runs"),
        ("mask = k < q - k", "<", "2 * k < q"),
        ("mask = k * 0.5 < q", "<", "keep `k` an int"),
        ("input ok: bool[_, _]; mask = ok[t, k]", "ok[t, k]", "k // 64"),
        ("input doc: i32[_]; mask = doc[k] == doc[q]", "doc[k]", "start[t]"),
        ("score = s if q - k < 9 else -inf", "s if q - k < 9 else -inf", "into `mask`"),
    ],
)
def test_a_slow_term_is_named_with_a_faster_form(statements, term, remedy):
    (slip,) = advice(variant(statements))
    assert statements[slip.span.column - 1 :][: slip.span.length] == term
    assert remedy in slip.remedy


@pytest.mark.parametrize("mask", ["2 * k < q", "k < q * 0.5", "start[t] <= k < stop[t]"])
def test_the_faster_forms_are_fast(mask):
    assert not list(advice(variant(f"input start: i32[_]; input stop: i32[_]; mask = {mask}")))


@pytest.mark.lengthy
def test_every_bundled_variant_is_explained_on_every_target():
    answer = json.loads(explain(*bundled(), "--context", 300, "--json").stdout)
    assert len(answer["variants"]) == len(bundled())
    for each in answer["variants"]:
        assert all(each["schedules"][target] for target in ("cuda", "pallas", "sycl", "triton"))


def test_a_huge_table_is_refused_only_if_the_mask_reads_it(tmp_path):
    def explained(use):
        table = "input huge: f32[131072, 131072]"
        (tmp_path / "a.attn").write_text(
            f"attention a {{ heads = 1; head_dim = 8; {table}; {use} }}"
        )
        return explain(tmp_path / "a.attn", "--context", 100)

    assert explained("score = s + huge[q, k]").exit_code == 0
    assert "`huge` is too large" in explained("mask = huge[q, k] > 0").stderr


def test_pictures(tmp_path):
    for name in "mask.png", "mask.svg":
        result = explain("streaming", "-o", tmp_path / name)
        assert "q - 1023 <= k < q + 1" in result.stdout and re.search("x·+x█+", result.stdout)
    assert (0xF5, 0x9F, 0x3B) in {c for _, c in Image.open(tmp_path / "mask.png").getcolors(9999)}
    assert ElementTree.parse(tmp_path / "mask.svg").getroot().tag.endswith("svg")


def test_the_readmes_picture_is_current(tmp_path):
    explain("gpt_oss_local", "-o", tmp_path / "mask.svg")
    assert (tmp_path / "mask.svg").read_text() == (ROOT / "docs" / "mask.svg").read_text()


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("llama3 --tile 128", 2, "128x64"),
        ("llama3 --tile sm_70", 2, "sm_90a"),
        ("llama3 -o mask.jpg", 2, ".svg or .png"),
        ("llama3 qwen2 -o mask.svg", 2, "one variant"),
        ("deepseek_v32_sparse -o mask.svg", 1, "no picture"),
        ("llama3 -o nowhere/mask.svg", 1, "No such file"),
    ],
)
def test_wrong_usage(words, status, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = explain(*words.split())
    assert result.exit_code == status and said in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.lengthy
def test_a_long_mask_is_sampled_and_its_waste_is_still_near():
    windows = (f"{300 * n} <= q - k < {300 * n + 100}" for n in range(200))
    spec = f"attention a {{ heads = 1; head_dim = 8; mask = {' or '.join(windows)} }}"
    lowered, started = lower(dsl.parse(spec).variant()), time.process_time()
    tiles = survey(lowered, Request(131072, 131072), TileShape(128, 64))
    assert time.process_time() - started < 15
    assert tiles.wasted == pytest.approx(2 / 3, abs=0.02)
