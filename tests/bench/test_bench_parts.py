"""The cases beyond the workloads file: drawn ones, other masks, and pairs."""

from collections import Counter
from dataclasses import replace
from itertools import combinations
from xml.etree import ElementTree

import pytest
import torch

import attnc
from attnc.bench import page, rivals
from attnc.bench.chart import chart
from attnc.bench.draw import draw_cases
from attnc.bench.parts import cases_in
from attnc.bench.problem import make_problem
from attnc.bench.results import CaseResult, Measurement, Ratio, ratios, summarise
from attnc.bench.run import problem_of
from attnc.bench.suite import load_suite, select, spread
from attnc.bench.warm import builds_of
from attnc.dsl import parse

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def cases():
    found = cases_in(["all"], load_suite().cases)
    named = {case.name: case for case in found}
    assert len(named) == len(found)
    return named


def test_a_draw_depends_on_its_seed_alone():
    assert draw_cases(20, 1) == draw_cases(20, 1)
    assert not {case.batch for case in draw_cases(20, 1)} & {c.batch for c in draw_cases(20, 2)}


def test_each_draw_keeps_the_shares_of_the_bundled_batches_and_has_a_rival():
    def kinds(cases):
        return Counter(case.name.split("/")[1].split("_")[0] for case in cases)

    bundled, figures = kinds(load_suite().cases), set()
    for seed in range(20):
        drawn = draw_cases(20, seed)
        assert all(abs(kinds(drawn)[kind] - n * 20 / 28) < 1 for kind, n in bundled.items())
        for case in drawn:
            assert rivals.contenders(case, rivals.find_rivals(["fa3"]))
            assert all(
                1 <= q <= kv for q, kv in zip(case.batch.q_lens, case.batch.kv_lens, strict=True)
            )
            figures.add(case.figures)
    assert {f.page for f in figures} == {16, 32, 64, 128, 256}
    assert {f.dim for f in figures} == {64, 96, 128, 192, 256, 576}
    assert 0.3 < sum(f.f16 for f in figures) / len(figures) < 0.6


def test_every_case_is_a_valid_spec_and_each_mask_has_flex_for_its_rival(cases):
    for case in cases.values():
        assert parse(case.spec).variant().is_indexer == case.name.startswith("dsa_index")
        names = [rival.name for rival in rivals.contenders(case, rivals.find_rivals())]
        if case.part == "masks":
            assert names == ["flex"]
        elif case.name.startswith("dsa_index"):
            assert names == ["torch_index"]


@pytest.mark.parametrize(
    ("name", "bundled"),
    [
        ("images_global/prefill", "gemma3_global"),
        ("images_local/prefill", "gemma3_local"),
        ("draft_tree/8_of_32", "draft_tree"),
        ("blocks_64/prefill", "block_sparse"),
        ("dsa_index/decode", "deepseek_v32_index"),
    ],
)
def test_the_variants_are_the_bundled_ones(cases, name, bundled):
    ours, theirs = parse(cases[name].spec).variant(), attnc.load(bundled).variant
    case = replace(cases[name], batch=spread([(1, 600, 700, 700)]))
    if case.figures.tree or case.figures.index:
        case = replace(case, batch=spread([(2, 8, 20, 30)]))
    assert (ours.heads, ours.kv_heads, ours.page) == (theirs.heads, theirs.kv_heads, theirs.page)
    small = {"heads": 4, "head_dim": 8} | ({"top": 4} if ours.is_indexer else {"kv_heads": 1})
    case = replace(case, figures=replace(case.figures, q_heads=4))
    ops = attnc.compile(case.spec, **small), attnc.load(bundled, **small)
    problem = problem_of(case, ops[0], CPU)
    arguments = [argument for argument in problem.arguments if argument is not None]
    assert torch.equal(*(op(*arguments, **problem.inputs) for op in ops))


def tables(case, entry, **figures):
    figures = replace(case.figures, q_heads=2, kv_heads=1, dim=8, **figures)
    case = replace(case, figures=figures, batch=spread([entry]))
    return problem_of(case, attnc.compile(figures.spec("a")), CPU).inputs


def test_images_are_whole_and_take_about_half_of_a_prompt(cases):
    inputs = tables(cases["images_local/prefill"], (1, 4000, 4100, 4100), image=16)
    start, stop, place = inputs["start"], inputs["stop"], torch.arange(100, 4100)
    inside = stop > start
    assert ((start <= place) & (place < stop)).equal(inside)
    assert set(start[inside].unique(return_counts=True)[1].tolist()) == {16}
    assert 0.4 < inside.float().mean() < 0.6


def test_a_draft_sees_itself_its_ancestors_and_no_others(cases):
    tree = tables(cases["draft_tree/8_of_32"], (1, 32, 40, 40))["tree"]
    assert tree.diagonal().all() and tree[:, 0].all() and tree.tril().equal(tree)
    assert (tree.float() @ tree.float() > 0).equal(tree) and tree.sum() < 32 * 8


def test_blocks_are_sparse_and_differ_by_head(cases):
    blocks = tables(cases["blocks_64/prefill"], (1, 1, 8192, 8192))["blocks"]
    assert blocks.diagonal(dim1=1, dim2=2).all() and not blocks[0].equal(blocks[1])
    assert 0.1 < blocks.sum() / (2 * 128 * 129 / 2) < 0.25


def test_a_drawn_tree_shares_the_whole_pages_of_its_prefixes(cases):
    batch = cases["llama3/tree7_table"].batch
    op = attnc.compile("attention a { heads = 1; head_dim = 8 }")
    problem = make_problem(op.variant, batch, CPU)
    assert max(map(len, batch.prefixes)) > 1
    for (r, one), (s, other) in combinations(enumerate(batch.prefixes), 2):
        alike = (stop for n, (_, stop) in enumerate(one, 1) if one[:n] == other[:n])
        common = max(alike, default=0) // 16
        used = -(-min(batch.kv_lens[r], batch.kv_lens[s]) // 16)
        same = problem.block_table[r, :used] == problem.block_table[s, :used]
        assert same[:common].all() and not same[common:].any()


def test_a_chosen_case_brings_its_baseline(cases):
    chosen = select(list(cases.values()), ["qwen2/decode_fp8"])
    assert [case.name for case in chosen] == ["qwen2/decode_bf16", "qwen2/decode_fp8"]


def test_the_slowest_builds_come_first_and_none_comes_twice(cases):
    names = [str(build) for build in builds_of(list(cases.values()), rivals.find_rivals())]
    assert Counter(name.split()[0] for name in names[:10]) == {"flex": 8, "torch_index": 2}
    assert sum(name.startswith("ours on llama3/") for name in names) == 2  # bf16 and fp8


def result(name, ours, theirs=None, latent=False, **others):
    rival = {"fa3": Measurement("ok", theirs)} if theirs else {}
    timed = (Measurement("ok", us) if us else Measurement("failed") for us in (ours, 2 * ours))
    return CaseResult(name, latent, 0, 0, 5, *timed, rival, **others)


RESULTS = (
    result("a/decode", 10, 80),
    result("b/decode", 40, 20, latent=True),
    result("c<d/decode", 10, 30, part="drawn"),
    result("a/bf16", 90, part="fp8"),
    result("a/fp8", 50, part="fp8", baseline="a/bf16"),
    result("a/broken", 0, part="fp8", baseline="a/bf16"),
)


def test_each_part_has_means_of_its_own_and_pairs_have_ratios():
    means = summarise(RESULTS)
    speedups = {name: round(group.speedup, 6) for name, group in means.items()}
    assert speedups == {"standard": 8, "latent": 0.5, "all": 2, "drawn": 3}
    assert means["all"].slowest_case == "b/decode"
    assert ratios(RESULTS) == [
        Ratio("a/fp8", "a/bf16", 5 / 9, 5 / 9),
        Ratio("a/broken", "a/bf16", None, None),
    ]


def test_the_page_has_one_table_the_means_and_the_losses():
    text = page.markdown(page.Run("attnc bench", {"device": "H100"}, "5 µs", RESULTS))
    text = text.replace(page.TIMES, "x")
    assert text.count("\n|---|") == 1
    assert "| b/decode | 5 | 40.0 | 80.0 | fa3 | 20.0 | 0.50 (0.25) |" in text
    assert "| a/fp8 | 5 | 50.0 | 100 | our bf16 | 90.0 | 1.80 (1.80) |" in text
    assert "- All cases: **2.00x** (1.00x), the geometric mean over 2." in text
    assert "- We lose: b/decode (0.50).\n- Our kernel failed or was wrong on: a/broken." in text


def test_the_page_gives_many_pairs_one_mean_and_one_row_each():
    results = [result("a/blind", 40, part="trees")]
    results += (
        result(f"a/{us}", us, part="trees", baseline="a/blind") for us in (5, 10, 20, 40, 80)
    )
    text = page.markdown(page.Run("attnc bench", {"device": "H100"}, "5 µs", results))
    text = " ".join(text.replace(page.TIMES, "x").split())
    assert "**0.50x** the time of our own baseline" in text and "highest is 2.00x, a/80." in text
    assert text.count("| our blind | 40.0 |") == 5 and "a/blind" not in text


def test_the_page_gives_the_time_of_a_rival_that_it_does_not_count():
    wrong = {"fa3": Measurement("wrong", 12.4, 0.08, "8% off"), "flex": Measurement("ok", 90)}
    results = [replace(result("a/decode", 10), rivals=wrong)]
    text = page.markdown(page.Run("attnc bench", {"device": "H100"}, "5 µs", results))
    assert "| flex | 90.0 | 9.00 (4.50) |" in text
    assert "- Not counted, as the output was wrong: fa3 on a/decode, in 12 µs (8% off)." in text


def test_the_chart_s_bars_run_from_one_on_a_logarithmic_axis():
    picture = ElementTree.fromstring(chart({"Cases": RESULTS[:3]}))
    paths = [each.get("d")[1:].replace("H", " ") for each in picture if each.get("stroke-width")]
    (one, _, eight), (half, _, also_one), _ = ([*map(float, path.split())] for path in paths)
    assert one == also_one and eight - one == pytest.approx(3 * (one - half), abs=0.3)
    assert "c<d/decode" in [each.text for each in picture]
