"""The kernel in the interpreter that models a TPU's memories, copies and semaphores."""

import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

from support.calls import assert_same_bits
from support.pallas import (
    KIT,
    bundled_op,
    module_of,
    padded,
    paged_words,
    run,
    run_index,
    searched_op,
)

# A copy happens only when it is waited for, so a missing wait leaves NaN in the buffer.
CHECKS = pltpu.InterpretParams(
    detect_races=True,
    out_of_bounds_reads="raise",
    uninitialized_memory="nan",
    dma_execution_mode="on_wait",
)
SHOWCASE = {
    "gpt_oss_local": {"heads": 16, "kv_heads": 2, "page": 64},
    "llama3": {"heads": 8, "kv_heads": 2, "page": 64},
    "llama4_chunk": {"heads": 5, "kv_heads": 1, "page": 64, "span": 96},
    "deepseek_v3_mla": {"heads": 16},
    "deepseek_v32_sparse": {"heads": 16, "top": 6},
}


@pytest.fixture(autouse=True)
def fresh_interpreter():
    yield
    pltpu.reset_tpu_interpret_mode_state()


def checked_module(variant):
    module = module_of(variant)
    module.SETTINGS = module.INTERPRETED._replace(interpret=CHECKS)
    return module


def run_checked(module, call, **keywords):
    """The result, and whether any launch raced. The interpreter forgets races at each launch."""
    detectors, stock = [], interpret_pallas_call.RaceDetectionState

    def recorded(*arguments, **options):
        detectors.append(stock(*arguments, **options))
        return detectors[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpret_pallas_call, "RaceDetectionState", recorded)
        is_indexer = call.op.variant.is_indexer
        result = run_index(module.index, call) if is_indexer else run(module, call, **keywords)
    assert detectors
    return result, any(detector.races_found for detector in detectors)


@pytest.mark.slow(but={"name": ["gpt_oss_local", "deepseek_v3_mla", "deepseek_v32_sparse"]})
@pytest.mark.parametrize("name", SHOWCASE)
def test_a_showcase_variant_has_no_race_and_reads_only_what_it_wrote(name):
    op = bundled_op(name, **SHOWCASE[name])
    q_lens, kv_lens, inputs = [1, 0, 3, 1, 1], [200, 9, 270, 0, 70], {}
    if op.variant.sink is not None:
        inputs["sinks"] = KIT.normal(op.variant.heads)
    if op.variant.keys is not None:
        q_lens, kv_lens = [1, 0, 2], [200, 9, 70]
        inputs["picks"] = KIT.ints([[0, 69, -1, 5, 5, 199]] * 4)
    call = KIT.call(op, q_lens, kv_lens, padding=1, **inputs)
    given = padded(call) if op.variant.latent else call
    result, raced = run_checked(checked_module(op.variant), given)
    assert not raced
    call.check(result)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "paged", "head_dim"),
    [("dilated", True, 64), ("dilated", False, 64), ("image", False, 128)],
)
def test_gathered_runs_have_no_race_and_stay_inside_the_arrays(name, paged, head_dim):
    op = searched_op(name, head_dim=head_dim, page=64)
    call = KIT.call(op, [1, 0, 2], [203, 9, 70], paged=paged)
    result, raced = run_checked(checked_module(op.variant), call)
    assert not raced
    call.check(result)


def test_the_checks_notice_a_missing_wait(monkeypatch):
    op = KIT.op(page=64)
    module = checked_module(op.variant)
    monkeypatch.setattr(module._Copies, "wait", lambda *_: None)
    call = KIT.call(op, [1], [70])
    with pytest.raises(AssertionError):
        call.check(run_checked(module, call)[0])


def test_wrong_lengths_and_pages_stay_inside_the_arrays():
    op = KIT.op(page=64)
    module, call = checked_module(op.variant), KIT.call(op, [1, 2, 1, 1], [70, 20, 130, 5])
    healthy = call.check(run_checked(module, call)[0])
    call.table[1, 0], call.table[2, 1], call.kv_lens[3] = 2**31 - 1, -(2**31), 2**31 - 1
    call.cu_q_lens[4] = 5000
    (out, lse), raced = run_checked(module, call)
    assert not raced
    assert out[1:].isnan().all()
    assert_same_bits((out[:1], lse[:, :1]), (healthy[0][:1], healthy[1][:, :1]))


@pytest.mark.parametrize("head_dim", [64, 128], ids=["lines", "matrix"])
def test_unpaged_keys_are_read_to_the_last_row_and_no_further(head_dim):
    op = KIT.op(head_dim=head_dim)
    module, call = checked_module(op.variant), KIT.call(op, [1, 1], [5, 19], paged=False)
    call = call.but(k=call.k[:-3], v=call.v[:-3])
    expected = call.check(run_checked(module, call, max_q_len=1)[0])
    call.kv_lens[1] = 900
    result, raced = run_checked(module, call, max_q_len=1)
    assert not raced
    assert_same_bits(result[0][0], expected[0][0])
    assert result[0][1].isnan().all()


@pytest.mark.slow(but={"kv_dtype": ["fp8_ds_index"], "page": [64]})
@pytest.mark.parametrize(
    ("kv_dtype", "page"), [("fp8_ds_index", 64), ("fp8_ds_index", 48), ("bf16", 64)]
)
def test_an_indexer_has_no_race_and_stays_inside_the_arrays(kv_dtype, page):
    op = bundled_op("deepseek_v32_index", heads=4, top=20, kv_dtype=kv_dtype, page=page)
    call = KIT.call(op, [1, 0, 2, 1], [140, 9, 70, 5], padding=1, weight=KIT.normal(5, 4))
    given = paged_words(call) if op.variant.formats else call
    # The last request's page and length are wrong.
    table, kv_lens = call.table.clone(), call.kv_lens.clone()
    table[3, 0], kv_lens[3] = 2**31 - 1, 2**31 - 1
    picks, raced = run_checked(checked_module(op.variant), given.but(table=table, kv_lens=kv_lens))
    assert not raced
    assert (picks[3] == -1).all()
    picks[3] = KIT.ints([*range(5), *[-1] * 15])
    call.check_index(picks)


@pytest.mark.slow(but={"paged": [False]})
@pytest.mark.parametrize("paged", [True, False], ids=["paged", "unpaged"])
def test_listed_blocks_have_no_race_and_stay_inside_the_arrays(paged):
    op = bundled_op("nsa_selected", heads=8, count=3)
    blocks = KIT.ints([[[0, 1, -1], [2, 2, 9], [-1, -1, -1], [2**31 - 1, 1, 0]]] * 2)
    call = KIT.call(op, [1, 1], [150, 70], paged=paged, blocks=blocks)
    result, raced = run_checked(checked_module(op.variant), call)
    assert not raced
    call.check(result)


@pytest.mark.slow(but={"name": ["deepseek_v32_sparse"]})
@pytest.mark.parametrize("name", ["deepseek_v32_sparse", "deepseek_v3_mla"])
def test_records_have_no_race_and_their_padding_has_no_effect(name):
    listed = {"top": 6} if "sparse" in name else {}
    op = bundled_op(name, heads=16, kv_dtype="fp8_ds_mla", **listed)
    inputs = {"picks": KIT.ints([[0, 69, -1, 6, 6, 199]] * 2)} if listed else {}
    call = KIT.call(op, [1, 1], [200, 70], **inputs)
    result, raced = run_checked(checked_module(op.variant), padded(call), max_q_len=1)
    assert not raced
    call.check(result)
