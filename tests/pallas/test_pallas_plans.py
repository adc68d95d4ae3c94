"""Plans and wrong metadata, on arrays of exactly the call's shapes."""

import numpy as np
import pytest
import torch

from support.calls import SINK, assert_same_bits
from support.pallas import KIT, bundled_op, device_module, module_of, run, run_index, to_jax
from support.plans import Listing, by_rules
from support.plans_pallas import planned


@pytest.mark.parametrize("name", ["llama3", "deepseek_v32_sparse"])
def test_the_rules_give_one_worker_the_same_plan(name):
    variant, tokens = bundled_op(name).variant, 900
    lengths = np.cumsum([0, 1, 600, 0, 8, 9, 1, 400]), [90000, 700, 5, 8, 4000, 3, 400]
    machine, listings, _ = planned(variant, *lengths, tokens)
    expected = by_rules(variant, machine, *lengths, tokens)
    wanted = [Listing(*map(each.get, Listing._fields)) for each in expected]
    assert sorted(listings) == sorted(each._replace(heavy_first=None) for each in wanted)
    buckets = {each["r"]: each["bucket"] for each in expected}
    assert [buckets[each.r] for each in listings] == [each["bucket"] for each in expected]


def test_a_bound_that_is_too_small_leaves_the_rest_to_the_last_tiling():
    op = KIT.op(heads=2, kv_heads=1)
    call = KIT.call(op, [1, 20, 3], [40, 150, 3], padding=1)
    call.check(run(device_module(op), call, max_q_len=1))


def test_a_bound_changes_no_launch_of_a_batch_invariant_variant():
    module = device_module(KIT.op(batch_invariant="true"))
    plan = module.plan(np.int32([0, 64]), np.int32([64]), tokens=64, max_q_len=1)
    assert len(plan.works) == len(module.SETTINGS.tilings) == 3


def test_a_plan_is_used_if_and_only_if_it_has_the_call_s_offsets():
    op = KIT.op()
    module, call = module_of(op.variant), KIT.call(op, [1, 1], [9, 20])
    plan = module.plan(*map(to_jax, (call.cu_q_lens, call.kv_lens)), tokens=2)
    idle = plan._replace(works=tuple(x._replace(item_of=x.item_of * 0 - 1) for x in plan.works))
    assert not run(module, call, plan=idle)[0].any()
    other = call.but(cu_q_lens=KIT.ints([0, 0, 2]))
    other.check(run(module, other, plan=idle))
    with pytest.raises(ValueError, match="made with a `key_range`"):
        run(module, call, plan=plan._replace(key_range=np.zeros((2, 2), np.int32)))


@pytest.mark.parametrize(
    ("statement", "picks"),
    [
        ("mask = causal and k // 16 % 2 == 0", None),
        ("mask = window(9 + 100 * g) and (g == 0 or k < 9)", None),
        ("input picks: i32[tokens, kv_heads, 2]; keys = picks; key_block = 8", [[0, 1], [7, 12]]),
    ],
    ids=["stride", "by head", "blocks"],
)
def test_what_stands_in_for_a_hidden_bad_page_has_no_effect(statement, picks):
    op = KIT.op(statement, heads=2, kv_heads=2)
    inputs = {"picks": KIT.ints([picks] * 2)} if picks else {}
    module, call = device_module(op), KIT.call(op, [1, 1], [105, 105], **inputs)
    k, v = (torch.cat([x[:1] * torch.nan, x]) for x in (call.k, call.v))
    call = call.but(k=k, v=v, table=call.table + 1)
    call.table[:, 1] = -1
    healthy = call.check(run(module, call))
    call.table[1, 6] = len(call.k)
    out, lse = run(module, call)
    assert out[1].isnan().all() and lse[:, 1].isnan().all()
    assert_same_bits(out[0], healthy[0][0])


@pytest.mark.parametrize(("page", "kv_dtype"), [(48, "bf16"), (32, "fp8_ds_index")])
def test_an_indexer_skips_a_bad_page(page, kv_dtype):
    op = KIT.op(kind="indexer", head_dim=128, top=1100, page=page, kv_dtype=kv_dtype)
    call = KIT.call(op, [1], [1100])
    call.table[0, 1024 // page] = -1
    kept = [k for k in range(1100) if k // page != 1024 // page]
    assert run_index(device_module(op).index, call)[0].tolist() == kept + [-1] * page


@pytest.mark.parametrize("score", ["s", "s * 1.1"])
def test_a_scale_of_any_sign_and_products_of_any_size(score):
    op = KIT.op(SINK, heads=3, kv_heads=3, dtype="f32", scale=0.9, score=score)
    sinks, k_scale = KIT.floats([-torch.inf, -3e38, -torch.inf]), KIT.floats([1, -1, 0])
    module = module_of(op.variant)
    call = KIT.call(op, [1], [600], sinks=sinks, k_scale=k_scale, values=lambda r, k, g: k // 200)
    for dot in 1e7, 1e12, -1e30:
        call.q[..., 0], call.k[..., 0] = 1, dot
        out, _ = run(module, call)
        torch.testing.assert_close(out, torch.ones_like(out))
    call = KIT.call(op, [1], [600], sinks=sinks, k_scale=k_scale)
    call.check(run(module, call))
