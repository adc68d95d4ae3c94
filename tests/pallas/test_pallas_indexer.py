"""The indexer on JAX arrays, with the block sizes that a device uses."""

import jax
import numpy as np
import pytest
import torch

import attnc
from support.calls import assert_same_bits
from support.pallas import KIT, bundled_op, device_module, paged_words, run_index, to_jax


@pytest.mark.exhaustive
def test_picks_span_panels_and_lines():
    """The cut falls among ties that lie in both of a row's panels."""
    op = KIT.op(
        "input sums: f32[_]; score = sums[k] + s * 0; mask = window(19000) or first(300)",
        **{"kind": "indexer", "head_dim": 128, "page": 1024, "top": 1300},
    )
    sums = -2 - KIT.normal(24000).abs()
    sums[::20], sums[::47] = -1, 3
    call = KIT.call(op, [1, 2], [24000, 23000], sums=sums)
    reference = attnc.Indexer(op.variant, attnc.targets.get("reference"))
    picks = run_index(device_module(op).index, call)
    assert_same_bits(picks, call.but(op=reference).index())
    tied = picks[sums[picks.long()] == sums[picks.long()].min()]
    assert tied.min() < 300 and tied.max() > 21000


@pytest.mark.slow(but={"page": [32]})
@pytest.mark.parametrize(("page", "dtype"), [(32, "bf16"), (16, "f32"), (128, "bf16"), (5, "bf16")])
def test_jitted_append_then_index_on_a_padded_cache(page, dtype):
    op = bundled_op(
        "deepseek_v32_index", heads=4, top=30, page=page, dtype=dtype, kv_dtype="fp8_ds_index"
    )
    call = KIT.call(op, [1], [300], weight=KIT.normal(1, 4), k_scale=0.75)
    k = KIT.normal(8, 128, dtype=call.q.dtype) * 2.0 ** torch.arange(-3, 5)[:, None].to(call.q)
    positions = torch.tensor([0, 1, 3, 38, 127, 299])
    slots = call.table[0, positions // page] * page + positions % page
    slots = torch.cat([slots, KIT.ints([-1, len(call.k) * page])]).int()
    given = paged_words(call)
    q, cache, _, *lengths = map(to_jax, given.arguments)

    @jax.jit
    def step(cache, k, slots, weight):
        cache, _ = op.append(k, None, cache, None, slots, k_scale=0.75)
        return cache, op(q, cache, *lengths, weight=weight, k_scale=0.75)

    cache, picks = step(cache, *map(to_jax, (k, slots, call.keywords["weight"])))
    reference = attnc.Indexer(op.variant, attnc.targets.get("reference"))
    reference.append(k, None, call.k, None, slots, k_scale=0.75)
    assert_same_bits(torch.tensor(np.asarray(cache)), paged_words(call).k)
    call.check_index(torch.tensor(np.asarray(picks)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("room", "tokens"), [(64, 32), (20, 16), (7, 1)])
def test_a_tile_has_fewer_tokens_where_their_sums_would_not_fit(room, tokens):
    op = bundled_op("deepseek_v32_index", heads=4, top=30, kv_dtype="fp8_ds_index")
    module = device_module(op)
    fitted, module.VMEM_BYTES = module._fitted, room * (2**16 + 2**13) * 5 // 3 + 5
    module._fitted = lambda tiling, capacity, _: fitted(tiling, capacity, False)
    assert fitted(module.SETTINGS.tilings[1], 1100, False).tokens == tokens
    call = KIT.call(op, [3, 35, 1], [1100, 35, 9], padding=1, weight=KIT.normal(40, 4))
    call.check_index(run_index(module.index, call))
