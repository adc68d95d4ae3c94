"""`attnc explain`."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from typer.testing import CliRunner

from attnc import dsl, targets
from attnc.cli import app
from attnc.codegen.mask.runs import Runs
from attnc.codegen.program import lower
from attnc.explain.advice import advice
from attnc.explain.formulas import formulas
from attnc.explain.lengths import telling_length
from attnc.explain.survey import Cell, survey
from attnc.specs import bundled
from attnc.targets.base import TileShape
from attnc.targets.pallas import source as pallas_source
from attnc.verify.case import Request
from attnc.verify.suite import CPU, DEVICE, make_cases
from support.machine import within_seconds

ROOT = Path(__file__).parents[2]
LONG = Request(4096, 4096)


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


def test_a_tpu_s_boxes_and_runs_are_those_of_its_kernel(tmp_path):
    def explained(statements):
        (path := tmp_path / "a.attn").write_text(variant(statements).listing)
        done = explain(path, "--tile", "v6e", "--context", 2304, "--json")
        return json.loads(done.stdout)["variants"][0]

    image = "mask = abs(q // 96 - k // 96) <= 4 and abs(q % 96 - k % 96) <= 4"
    height = pallas_source.lowered(variant(image)).runs.height
    assert explained(image)["runs"]["height"] == height != lower(variant(image)).runs.height
    documents = explained("input doc: i32[_]; mask = doc[q] == doc[k]")
    assert (documents["tile"]["keys"], documents["runs"]) == (32, None)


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


def cost(statements, request=LONG, inputs=None):
    spec = variant(statements)
    tiles = survey(lower(spec), request, TileShape(128, 64), inputs, lines=12)
    return tiles.visited, list(advice(spec, tiles))


@pytest.mark.parametrize(
    ("statements", "term", "remedy"),
    [
        ("mask = causal and (q - k < 128 or (q - k) % 128 == 0)", "%", "`merge_states`"),
        ("mask = causal and not (q - k >= 128 and (q - k) % 200 != 0)", "%", "whole runs"),
        ("mask = causal and (q // 128 == k // 128 or k % 128 >= 120)", "%", "whole runs"),
        ("mask = (q - k) % 4 == 0; batch_invariant = true", "%", "whole runs"),
        ("mask = abs(q // 64 - k // 64) < 4 and abs(q % 64 - k % 64) < 4", "%", "fewer rows"),
        ("mask = causal and (window(16) or first(1))", "window(16)", "smaller tile"),
        ("mask = k - q == q - k", "==", "2 * k < q"),
        ("input ok: i32[_]; mask = ok[k * q % 999] == 1", "ok[k * q % 999]", "k // 64"),
        ("input doc: i32[_]; mask = causal and doc[k] == doc[q]", "doc[k]", "order the tokens"),
        ("score = s if q - k < 9 else -inf", "s if q - k < 9 else -inf", "into `mask`"),
    ],
)
def test_the_term_to_blame_is_named_with_a_remedy(statements, term, remedy):
    _, (slip,) = cost(statements)
    assert statements[slip.span.column - 1 :][: slip.span.length] == term
    assert remedy in slip.remedy


@pytest.mark.parametrize(
    "mask",
    [
        "2 * k < q",
        "k < q * 0.5",
        "k // 128 % 4 == 0",
        "window(2048) and (q - k) % 4 == 0",
        "causal and q - k >= 128 and (q - k) % 8 == 0",
        " or ".join(f"{600 * n} <= q - k < {600 * n + 200}" for n in range(6)),
    ],
)
def test_a_mask_that_wastes_little_gets_no_advice(mask):
    visited, slips = cost(f"mask = {mask}")
    assert 1 <= visited <= 2 and not slips


def test_boxes_and_runs_are_counted_and_drawn_where_their_keys_lie():
    image = lower(variant("mask = abs(q // 16 - k // 16) <= 1 and abs(q % 16 - k % 16) <= 1"))
    boxed = replace(image, runs=Runs(1, 16, 4))
    tiles = survey(boxed, Request(320, 320), TileShape(16, 32))
    q, k = np.ogrid[:320, :320]
    seen = (abs(q // 16 - k // 16) <= 1) & (abs(q % 16 - k % 16) <= 1)
    assert (np.isin(tiles.cells, [Cell.UNMASKED, Cell.MASKED]) == seen).all()
    assert tiles.visible_pairs == seen.sum()
    assert tiles.computed_pairs >= (tiles.cells != Cell.SKIPPED).sum() > seen.sum()


DOCUMENTS = """attention a { heads = 4; kv_heads = 1; head_dim = 8
  input doc: i32[requests, _]; input unused: f32[_]; input gate: f32[tokens]
  mask = causal and doc[r, q] == doc[r, k] and gate[t] > 0
}"""
DOC, GATE = np.arange(2048)[None] // 512, np.ones(2048)


@pytest.fixture
def explain_with(tmp_path):
    (tmp_path / "a.attn").write_text(DOCUMENTS)

    def explained(name, *words, **tensors):
        if tensors and name.endswith(".npz"):
            np.savez(tmp_path / name, **tensors)
        elif tensors:
            save = torch.save if ".pt" in name else save_file
            save({name: torch.as_tensor(x) for name, x in tensors.items()}, tmp_path / name)
        return explain(tmp_path / "a.attn", "--inputs", tmp_path / name, *words)

    return explained


@pytest.mark.parametrize("name", ["in.npz", "in.pt", "in.pth", "in.safetensors"])
def test_a_files_inputs_give_the_length_and_the_figure(explain_with, name):
    """A document has 16 tiles of 32 tokens, which visit 1, 1, 2, 2, ... 8 tiles of 64 keys."""
    gate = GATE if name == "in.npz" else torch.tensor(GATE, dtype=torch.bfloat16)
    (found,) = json.loads(explain_with(name, "--json", doc=DOC, gate=gate).stdout)["variants"]
    visited = 72 * 32 * 64 / (512 * 513 / 2)
    assert found["cost"] == {"q_len": 2048, "kv_len": 2048, "visited_per_visible": visited}
    assert found["inputs"].endswith(name) and not found["advice"]


def test_random_inputs_are_said_to_be_so_and_the_default_length_is_a_real_one(tmp_path):
    (tmp_path / "a.attn").write_text(DOCUMENTS)
    said = explain(tmp_path / "a.attn").stdout
    assert "8,192 queries on 8,192 keys.\nThat is with random inputs" in said
    assert "slow: " in said and "a.attn:3:34: " in said and "summaries of `doc`" in said
    assert "random" not in explain("llama3", "--context", 64).stdout


@pytest.mark.parametrize(
    ("words", "tensors", "said"),
    [
        ("", {"docs": DOC, "gate": GATE}, "did you mean `docs`"),
        ("", {"doc": DOC[0], "gate": GATE}, "`doc`: i32[requests, _], got the shape [2048]"),
        ("", {"doc": DOC * 0.5, "gate": GATE}, "got elements of type float64"),
        ("", {"doc": DOC << 32, "gate": GATE}, "32 bits cannot hold"),
        ("", {"doc": DOC, "gate": GATE[:0]}, "got 0 where 1 should be"),
        ("", {"doc": DOC.repeat(2, 0), "gate": GATE}, "add --tokens"),
        ("--tokens 3000", {"doc": DOC, "gate": GATE}, "the inputs have 2,048 tokens"),
        ("--context 3000", {"doc": DOC, "gate": GATE}, "`doc` covers 2,048"),
    ],
)
def test_wrong_inputs_are_refused_with_the_cause(explain_with, words, tensors, said):
    result = explain_with("in.npz", *words.split(), **tensors)
    assert result.exit_code == 1 and said in " ".join(result.stderr.split())


def test_an_input_by_slot_gives_the_length(explain_with, tmp_path):
    statements = "input doc: i32[slots]; mask = causal and doc[q_slot] == doc[k_slot]"
    (tmp_path / "a.attn").write_text(f"attention a {{ heads = 1; head_dim = 8; {statements} }}")
    assert "300 queries on 300 keys" in explain_with("in.npz", doc=DOC[0, :300]).stdout
    assert "`doc` covers 300" in explain_with("in.npz", "--context", 301).stderr


@pytest.mark.parametrize("span", [3, [3], 3.0])
def test_a_scalar_is_taken_as_a_call_takes_it(explain_with, tmp_path, span):
    statements = "input span: f32; mask = causal and q - k < span"
    (tmp_path / "a.attn").write_text(f"attention a {{ heads = 1; head_dim = 8; {statements} }}")
    result = explain_with("in.npz", "--json", "--context", 64, span=span)
    assert json.loads(result.stdout)["variants"][0]["cost"]["visited_per_visible"] == 64 * 64 / 189


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_file_that_is_not_tensors_by_name_is_refused_and_not_run(explain_with, tmp_path):
    code = MakesAFolder(tmp_path / "ran")
    torch.save({"doc": code}, tmp_path / "code.pt")
    np.savez(tmp_path / "code.npz", doc=np.array([code]))
    torch.save(torch.tensor(DOC), tmp_path / "bare.pt")
    (tmp_path / "cut.safetensors").write_bytes(b"\x10\0")
    for name in "code.pt", "code.npz", "bare.pt", "cut.safetensors":
        result = explain_with(name)
        assert result.exit_code == 1 and "expected only tensors by name" in result.stderr
    assert not (tmp_path / "ran").exists()
    assert "No such file" in explain_with("absent.npz").stderr
    assert ".npz, .safetensors, .pt" in explain_with("in.npy").stderr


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
    lowered = lower(dsl.parse(spec).variant())
    with within_seconds(15):
        tiles = survey(lowered, Request(131072, 131072), TileShape(128, 64))
    # A band of 100 keys, for 128 queries, takes 256 keys in runs. Nothing between bands is read.
    assert tiles.visited == pytest.approx(2.56, abs=0.15)
