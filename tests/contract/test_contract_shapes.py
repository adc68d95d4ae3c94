"""Head counts, head sizes, page sizes and strides that hand-written kernels have mishandled."""

import pytest
import torch

from support.calls import NAN, assert_rows, assert_same_bits, guarded, misaligned


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.parametrize("heads", [10, 14])
def test_groups_that_are_no_power_of_two(kit, heads):
    call = kit.call(kit.op(heads=heads, kv_heads=2), [4], [4], values=lambda r, k, g: g)
    assert_rows(call.run(), [[h // (heads // 2) for h in range(heads)]] * 4)


def test_a_group_taller_than_a_tile(kit):
    kit.call(kit.op(heads=150, kv_heads=1, head_dim=16), [1, 3], [40, 20]).check()


@pytest.mark.slow("sycl")
def test_values_narrower_than_keys(kit):
    op = kit.op(heads=2, head_dim=192, value_dim=128)
    call = kit.call(op, [1], [5], values=lambda r, k, g: g + 1)
    out, assert_intact = guarded(call.new_out(), 7)
    result = call.run(out=out)
    assert result[0].shape == (1, 2, 128)
    assert_rows(result, [[1, 2]])
    assert_intact()


@pytest.mark.slow("pallas", "sycl", but={"head_dim": [80]})
@pytest.mark.parametrize("head_dim", [32, 80, 96])
def test_every_channel_of_a_small_or_odd_head_is_written(kit, head_dim):
    assert_rows(kit.ramp(kit.op(head_dim=head_dim), [1], [2]).run(), [0.5])


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.parametrize(
    ("page", "kv_len"), [(1, 70), (3, 70), (48, 49), (544, 545), (2048, 2100), (256, 6144)]
)
def test_the_page_size_does_not_change_the_result(kit, page, kv_len):
    odd = kit.call(kit.op(page=page), [2], [kv_len])
    # The same tokens, so each layout is also held to the other's reference.
    kit.call(kit.op(), [2], [kv_len]).check(odd.check())


def test_k_and_v_may_be_halves_of_one_buffer(kit):
    call = kit.ramp(kit.op(), [1], [16])
    assert call.table[0, 0] == 1
    both = torch.stack([call.k, call.v], dim=1)
    result = call.but(k=both[:, 0], v=both[:, 1]).run()
    assert_rows(result, [7.5])
    assert_same_bits(result, call.run())


def test_k_and_v_each_have_their_own_strides(kit):
    call = kit.call(kit.op(heads=4, kv_heads=2), [1, 5], [70, 20])
    head_major = call.k.transpose(1, 2).contiguous().transpose(1, 2)
    page_minor = call.v.transpose(0, 1).contiguous().transpose(0, 1)
    assert_same_bits(call.but(k=head_major, v=page_minor).run(), call.check())


@pytest.mark.slow("pallas")
@pytest.mark.slow("sycl", but={"head_dim": [64]})
@pytest.mark.parametrize("head_dim", [64, 256])
def test_q_and_out_may_be_views_on_every_call(kit, head_dim):
    call = kit.call(kit.op(heads=4, kv_heads=2, head_dim=head_dim), [3], [20])
    expected = call.check()
    fused = call.q.new_full((3, 4 + 2 + 2, head_dim), NAN)
    fused[:, :4] = call.q
    head_major = call.q.transpose(0, 1).contiguous().transpose(0, 1)
    for q in (fused[:, :4], head_major) * 2:
        assert_same_bits(call.but(q=q).run(), expected)

    wide = call.q.new_full((4, 3, 2 * head_dim), 7)
    assert_same_bits(call.run(out=wide[..., :head_dim].transpose(0, 1)), expected)
    assert (wide[..., head_dim:] == 7).all()


def test_nothing_needs_to_be_aligned(kit):
    call = kit.call(kit.op(heads=4, kv_heads=2), [1, 5], [70, 20])
    names = ("q", "k", "v", "cu_q_lens", "kv_lens", "table")
    shifted = call.but(**{name: misaligned(getattr(call, name)) for name in names})
    call.check(shifted.run(out=misaligned(call.new_out())))


def test_metadata_and_inputs_may_be_strided(kit):
    op = kit.op("input prefix: i32[requests]", mask="causal or k < prefix[r]")
    call = kit.call(op, [1, 5], [70, 20])
    keywords = {"prefix": kit.ints([0, 19]), "key_range": kit.ints([[3, 60], [1, 20]])}

    def strided(tensor):
        return torch.stack([tensor, torch.full_like(tensor, 5)], dim=-1)[..., 0]

    names = ("cu_q_lens", "kv_lens", "table")
    spread = call.but(**{name: strided(getattr(call, name)) for name in names})
    result = spread.run(**{name: strided(value) for name, value in keywords.items()})
    assert_same_bits(result, call.check(**keywords))


def test_unpaged_keys_may_be_slices_of_a_fused_projection(kit):
    op = kit.op(heads=4, kv_heads=2)
    call = kit.call(op, [1, 0, 20], [70, 4, 20], paged=False)
    fused = torch.cat([call.k, call.v], dim=1)
    result = call.but(k=fused[:, :2], v=fused[:, 2:]).check()
    kit.call(op, [1, 0, 20], [70, 4, 20]).check(result)


def test_the_result_is_the_tensor_given_or_a_new_one(kit):
    call = kit.call(kit.op(heads=4, kv_heads=2), [1, 5], [70, 20])
    out = call.new_out()
    assert call.op(*call.arguments, out=out) is out
    assert_same_bits(call.op(*call.arguments), out)
    _, lse = call.check()
    assert (lse.shape, lse.dtype) == ((4, 6), torch.float32)


@pytest.mark.parametrize("max_q_len", [None, 70])
def test_prefill_decode_and_drafts_in_any_order(kit, max_q_len):
    q_lens, kv_lens = [1, 70, 0, 4, 1, 33, 0, 1], [300, 70, 9, 130, 1, 200, 0, 64]
    kit.call(kit.op(heads=4, kv_heads=2), q_lens, kv_lens, padding=3).check(max_q_len=max_q_len)


@pytest.mark.parametrize("q_len", [1, 4])
def test_a_tight_bound_on_the_query_length(kit, q_len):
    call = kit.call(kit.op(heads=4, kv_heads=2), [q_len, 0, 1], [300, 9, 64], padding=2)
    call.check(max_q_len=q_len)
