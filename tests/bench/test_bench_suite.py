"""The workloads file, the problems made from it, and the work that they need."""

import json
import subprocess
import sys

import pytest
import torch

import attnc
from attnc.bench import floor
from attnc.bench.draw import draw_cases
from attnc.bench.problem import make_problem
from attnc.bench.recognise import figures_of
from attnc.bench.suite import Batch, load_suite, select
from attnc.dsl import parse
from attnc.specs import bundled

CPU = torch.device("cpu")


def test_contexts_are_spread_evenly_over_their_range(tiny):
    assert tiny["plain/decode"].batch == Batch((1, 1, 1), (9, 39, 70))
    assert tiny["plain/mixed"].batch == Batch((1, 1, 11), (5, 30, 21))


def test_the_bundled_suite_has_24_standard_cases_and_4_latent_ones():
    variants = [parse(case.spec).variant() for case in load_suite().cases]
    assert [sum(v.latent is latent for v in variants) for latent in (False, True)] == [24, 4]


def test_cases_are_chosen_by_variant_by_batch_or_by_both():
    def chosen(*patterns):
        return [case.name for case in select(load_suite().cases, patterns)]

    assert chosen("qwen2") == ["qwen2/decode", "qwen2/mixed"]
    assert chosen("draft", "dsa/d*") == ["llama3/draft", "dsa/decode_far"]
    with pytest.raises(attnc.InputError, match="no case matches `lama3`"):
        chosen("qwen2", "lama3")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"batches": None}, "expected an object `batches`"),
        ({"variants": {"plain": {"heads": 4}}}, "must give q_heads, kv_heads, dim, page"),
        (
            {"variants": {"a": {"q_heads": "4", "kv_heads": 1, "dim": 8, "page": 1}}},
            "cannot be '4'",
        ),
        ({"batches": {"decode": [[1, 9, 4, 4]]}}, "no query longer than its context"),
        ({"cases": {"plane": ["decode"]}}, "unknown variant `plane`"),
        ({"cases": {"plain": ["prefill"]}}, "unknown batch `prefill`"),
        ({"cases": {}}, "`cases` is empty"),
    ],
)
def test_a_wrong_workloads_file_is_explained(workloads, change, words):
    workloads.write_text(json.dumps(json.loads(workloads.read_text()) | change))
    with pytest.raises(attnc.InputError, match=words):
        load_suite(workloads)


def test_a_missing_workloads_file_is_explained(tmp_path):
    with pytest.raises(attnc.InputError, match="No such file"):
        load_suite(tmp_path / "absent.json")


def test_the_command_imports_without_torch():
    code = "import sys, attnc.cli.bench; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def problem_of(case):
    return make_problem(parse(case.spec).variant(), case.batch, CPU)


def test_each_page_belongs_to_one_request(tiny):
    problem = problem_of(tiny["plain/mixed"])
    used = torch.cat([row[:n] for row, n in zip(problem.block_table, (2, 8, 6), strict=True)])
    assert sorted(used.tolist()) == list(range(len(problem.k_cache))) != used.tolist()


def test_picks_are_distinct_earlier_keys_and_then_holes(tiny):
    picks = problem_of(tiny["sparse/mixed"]).inputs["picks"].tolist()
    for row, place in zip(picks, [4, 29, *range(10, 21)], strict=True):
        count = min(12, place + 1)
        assert len(set(row[:count]) & set(range(place + 1))) == count
        assert row[count:] == [-1] * (12 - count)


@pytest.mark.parametrize("chunk", [1 << 25, 50], ids=["whole", "in pieces"])
def test_the_work_equals_a_count_of_every_pair(tiny, monkeypatch, chunk):
    monkeypatch.setattr("attnc.call.visibility._CHUNK", chunk)
    for case in tiny.values():
        f, problem = case.figures, problem_of(case)
        pairs, keys, row = 0, set(), 0
        lengths = zip(case.batch.q_lens, case.batch.kv_lens, strict=True)
        for r, (q_len, kv_len) in enumerate(lengths):
            for q in range(kv_len - q_len, kv_len):
                for k in problem.inputs["picks"][row].tolist() if f.topk else range(kv_len):
                    near = not f.window or q - k < f.window or k < f.keep_first
                    if 0 <= k <= q and near and (not f.chunk or q // f.chunk == k // f.chunk):
                        pairs += 1
                        keys.add((r, k))
                row += 1
        width = f.dim + (f.v_dim or f.dim)
        elements = len(keys) * f.kv_heads * (f.dim if f.v_dim else width) + row * f.q_heads * width
        assert floor.count_work(problem) == floor.Work(2 * pairs * f.q_heads * width, 2 * elements)


def test_the_work_of_a_mask_that_differs_by_head():
    spec = "attention a { heads = 4; kv_heads = 2; head_dim = 8; mask = window(h + 1) }"
    work = floor.count_work(make_problem(parse(spec).variant(), Batch((1,), (9,)), CPU))
    assert work == floor.Work(2 * (1 + 2 + 3 + 4) * 16, 2 * ((2 + 4) * 16 + 4 * 16))


def test_the_floor_is_a_launch_plus_the_slower_of_operations_and_bytes():
    ceilings = floor.Ceilings(launch_us=5, flops_per_us=100, bytes_per_us=10)
    assert ceilings.floor_us(floor.Work(flops=1000, bytes=30)) == 15
    assert ceilings.floor_us(floor.Work(flops=1000, bytes=300)) == 35


def test_figures_are_recognised_in_the_spec_that_they_make(tiny):
    for case in (*tiny.values(), *load_suite().cases, *draw_cases(4, seed=0)):
        assert figures_of(parse(case.spec).variant()) == case.figures


@pytest.mark.parametrize("name", ["llama3", "gpt_oss_local", "llama4_chunk", "streaming"])
def test_bundled_variants_have_the_figures_of_the_suite(name):
    assert figures_of(attnc.load(name).variant) == load_suite().variants[name]


@pytest.mark.parametrize(
    "statement",
    ["mask = abs(q - k) < 64", "score = s - (q - k)", "dtype = f32", "sink = 1", "value_dim = 32"],
)
def test_a_spec_that_rivals_do_not_know_has_no_figures(statement):
    spec = f"attention a {{ heads = 4; head_dim = 64; {statement} }}"
    assert figures_of(parse(spec).variant()) is None


def test_the_floor_counts_listed_blocks_and_a_record_s_bytes():
    blocks = attnc.load("nsa_selected").variant
    # Each list holds both blocks, and the mask cuts the second short.
    assert floor.count_work(make_problem(blocks, Batch((1,), (100,)), CPU)) == floor.Work(
        2 * 64 * 100 * 320, 2 * 320 * (4 * 100 + 64)
    )
    records = attnc.load("deepseek_v3_mla", kv_dtype="fp8_ds_mla", heads=1).variant
    assert floor.count_work(make_problem(records, Batch((1,), (100,)), CPU)).bytes == (
        656 * 100 + 2 * 1088
    )


@pytest.mark.parametrize("name", sorted(bundled()))
def test_every_bundled_variant_gets_a_problem_that_it_accepts(name):
    op = attnc.load(name, target="reference")
    problem = make_problem(op.variant, Batch((1, 3), (20, 9)), CPU)
    assert op(*problem.arguments, check=True, **problem.inputs).isfinite().all()
    assert floor.count_work(problem).flops > 0
