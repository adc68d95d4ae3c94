"""The keys that a kernel visits where it must search for them, counted in the interpreter."""

from collections import Counter

import jax
import numpy as np
import pytest
import torch

from attnc.codegen.ir.evaluate import bind_inputs
from attnc.codegen.ir.evaluate import run as evaluate
from attnc.codegen.mask import visits
from attnc.targets.pallas.source import lowered
from attnc.targets.pallas.tensors import _QUICK
from support.calls import assert_same_bits
from support.pallas import KIT, device_module, module_of, run, run_index, searched_op

# A prefill of the last tokens of a request.
TOKENS, LENGTH = 1024, 4096


def documents(length, shuffled=False):
    """Of 100 to 700 tokens. Shuffled, their numbers are in no order."""
    rng = np.random.default_rng(0)
    numbers = rng.permutation(length) if shuffled else np.arange(length)
    return KIT.ints(np.repeat(numbers, rng.integers(100, 700, length))[None, :length].copy())


def inputs_of(name, length):
    if "documents" in name:
        return {"doc": documents(length, shuffled=name.startswith("unsorted"))}
    if name == "blocks":
        count = -(-length // 128)
        drawn = KIT.normal(count, count) > 1
        return {"table": drawn | torch.eye(count, dtype=torch.bool)}
    return {}


def watched(module, monkeypatch):
    """The slot and the keys of each copy, and the width of each step of a softmax."""
    copies, widths, start = [], [], module._Copies.start

    def counted_start(self, buffer, slot, at, keys):
        jax.debug.callback(lambda slot: copies.append((int(slot), keys)), slot)
        start(self, buffer, slot, at, keys)

    def counted_accumulate(sums, g, logits, *rest):
        jax.debug.callback(lambda: widths.append(logits.shape[1]))
        accumulate(sums, g, logits, *rest)

    monkeypatch.setattr(module._Copies, "start", counted_start)
    if accumulate := getattr(module, "_accumulate", None):
        monkeypatch.setattr(module, "_accumulate", counted_accumulate)
    return copies, widths


def predicted(program, inputs, q_len, length, tokens, run_keys):
    """The first key of each run for each tile of rows, and the pairs that are visible."""
    given = {"r": 0, "g": 0, "q_len": q_len, "kv_len": length, "k_start": 0, "k_stop": length}
    given = {name: np.int32(x) for name, x in (given | {"TILE_KEYS": run_keys}).items()}
    given |= bind_inputs({name: x.numpy() for name, x in inputs.items()})
    for summary in program.summaries:
        given |= visits.summarise(summary, given)
    keys, tiles, pairs = np.arange(length, dtype=np.int32), [], 0
    for places in keys[:q_len].reshape(-1, tokens):
        t = visits.in_order(program.runs, places, q_len)
        names = given | {"q": t + np.int32(length - q_len), "t": t, "h": 0 * t}
        names |= evaluate(program.walk.bounds, names)
        column = {name: names[name][:, None] for name in "qth"}
        pairs += evaluate(program.visible, names | column | {"k": keys})["seen"].sum()
        if program.runs:
            tiles.append(visits.gathered(program.search, program.runs, names)[0])
            continue
        firsts = keys[::run_keys]
        ends = {"k_first": firsts, "k_last": firsts + np.int32(run_keys - 1)}
        wanted = evaluate(program.tile_test, names | column | ends)["wanted"]
        if search := program.search:
            wanted &= evaluate(search.test, {**visits.with_extremes(search, names), **ends})[
                "wanted"
            ]
        tiles.append(firsts[wanted].tolist())
    return tiles, pairs


def count(op, inputs, monkeypatch):
    """Keys multiplied ÷ keys visible for one prefill, in a device's blocks. Checks each visit."""
    module = device_module(op)
    tiling = module.SETTINGS.tilings[-1]
    module.SETTINGS = module.SETTINGS._replace(tilings=(tiling,))
    module.attention = jax.jit(
        module.attention, static_argnames="return_lse", compiler_options=_QUICK
    )
    copies, widths = watched(module, monkeypatch)
    # The second request leaves room after the first, and rows that the stride divides, so that each
    # run takes one copy.
    call = KIT.call(op, [TOKENS, 0], [LENGTH, 257], paged=False, **inputs)
    call.check(run(module, call))
    tiles, pairs = predicted(lowered(op.variant), inputs, TOKENS, LENGTH, tiling.tokens, module.RUN)
    origin = int(call.keywords["kv_starts"][0])
    assert Counter(copies) == Counter((origin + k, module.RUN) for own in tiles for k in own)
    # A masked step is rounded up to whole parts.
    parts = sum(-(-len(own) * module.RUN // module.EDGE_KEYS) for own in tiles)
    assert sum(widths) == parts * module.EDGE_KEYS
    return sum(widths) * tiling.tokens / pairs


@pytest.mark.lengthy
@pytest.mark.slow(but={"name": ["image"]})
@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("documents", 2.5),
        ("unsorted documents", 4),
        ("image", 4),
        ("video", 9),
        ("dilated", 2),
        ("bands", 4.5),
        ("blocks", 1.3),
    ],
)
def test_a_kernel_visits_the_runs_that_the_analysis_finds(name, most, monkeypatch):
    op = searched_op(name.removeprefix("unsorted "), heads=4, kv_heads=1)
    ratio = count(op, inputs_of(name, LENGTH), monkeypatch)
    print(f"{name}: {ratio:.2f} keys visited for each that is visible")
    assert ratio < most


@pytest.mark.exhaustive
def test_a_far_document_is_found_with_a_few_looks(monkeypatch):
    """A decode at 300,000 keys, which sees its first 200 and its last 100."""
    op, length = searched_op("documents", head_dim=16, page=1024), 300_000
    doc = torch.arange(length, dtype=torch.int32)[None] // 500 + 1
    doc[0, :200] = doc[0, -100:] = 0
    module, looks = device_module(op), []
    copies, _ = watched(module, monkeypatch)
    near = module._look_near

    def counted(*arguments):
        jax.debug.callback(lambda: looks.append(1))
        return near(*arguments)

    monkeypatch.setattr(module, "_look_near", counted)
    call = KIT.call(op, [1], [length], doc=doc)
    call.check(run(module, call))
    assert [keys for _, keys in copies] == [32] * (7 + 4)
    # Without the far pass it would take 74.
    assert len(looks) == 2


@pytest.mark.exhaustive
def test_a_kv_head_multiplies_only_the_blocks_that_its_own_table_has(monkeypatch):
    op = KIT.op("input table: bool[heads, _]; mask = table[h, k // 128]", heads=3, page=128)
    table = torch.zeros(3, 20, dtype=torch.bool)
    table[0, [1, 7]] = table[1, [7, 8, 19]] = True
    module = device_module(op)
    copies, widths = watched(module, monkeypatch)
    call = KIT.call(op, [1], [2500], table=table)
    call.check(run(module, call))
    assert ([keys for _, keys in copies], widths) == ([128] * 4, [128] * 5)


@pytest.mark.exhaustive
def test_an_indexer_skips_tiles_and_picks_by_position(monkeypatch):
    op = searched_op("documents", kind="indexer", head_dim=128, top=300, page=128)
    doc = torch.ones(1, 20_000, dtype=torch.int32)
    doc[0, 100:300] = doc[0, 9000:9100] = doc[0, -20:] = 0
    module = module_of(op.variant)
    copies, _ = watched(module, monkeypatch)
    call = KIT.call(op, [1], [20_000], doc=doc)
    call.check_index(run_index(module.index, call))
    assert len(copies) == len({int(k) // 128 for k in (doc[0] == 0).nonzero()})
    # Now it sees more than a panel of keys.
    doc[0, -1] = 1
    call.check_index(run_index(module.index, call))


@pytest.mark.exhaustive
@pytest.mark.parametrize("paged", [True, False], ids=["paged", "unpaged"])
@pytest.mark.parametrize("head_dim", [64, 128], ids=["lines", "matrix"])
def test_skipping_keeps_a_row_s_bits_whichever_rows_share_its_tile(head_dim, paged):
    op = searched_op("documents", batch_invariant="true", head_dim=head_dim)
    call = KIT.call(op, [200], [1500], paged=paged, doc=documents(1500, shuffled=True))
    out, lse = call.check()
    fewer = call.but(q=call.q[-77:], cu_q_lens=KIT.ints([0, 77]))
    assert_same_bits(fewer.run(), (out[-77:], lse[:, -77:]))
