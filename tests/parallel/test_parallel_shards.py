"""How heads and keys are shared out, in one process."""

import pytest
import torch

import attnc
from attnc import InputError, SpecError
from attnc.parallel import HeadShard, gather_heads, merge_contexts, split_context
from attnc.specs import bundled
from support.calls import SINK, Kit

KIT = Kit("reference", torch.device("cpu"))
FIELDS = {"heads": 8, "kv_heads": 2, "head_dim": 16, "dtype": "f32"}


@pytest.mark.parametrize("world", [1, 2, 4, 8])
def test_shards_join_into_the_whole(world):
    op = KIT.op(
        SINK,
        "input seen: bool[requests, _, _]; input lift: f32[kv_heads, heads]; input span: i32",
        "input picks: i32[tokens, kv_heads, 8]; input unread: f32[heads]",
        keys="picks",
        mask="window(span) and seen[r, h, k // 4]",
        score="s * lift[g, h]",
        **FIELDS,
    )
    inputs = {"sinks": KIT.normal(8), "lift": KIT.normal(2, 8), "unread": KIT.normal(8), "span": 18}
    inputs |= {"seen": KIT.normal(2, 8, 5) > -1, "picks": (KIT.normal(4, 2, 8) * 9).abs().int()}
    call = KIT.call(op, [3, 1], [20, 9], k_scale=KIT.floats([0.5, 2]), v_scale=0.5, **inputs)
    parts = []
    for shard in (HeadShard(op, rank, world) for rank in range(world)):
        caches = call.k[:, :, shard.kv_heads], call.v[:, :, shard.kv_heads]
        keywords = shard.keywords(return_lse=True, **call.keywords)
        parts.append(shard.op(call.q[:, shard.heads], *caches, *call.arguments[3:], **keywords))
    outs, lses = zip(*parts, strict=True)
    call.check((torch.cat(outs, 1), torch.cat(lses)))


def test_every_bundled_attention_can_be_split():
    ops = [op for op in map(attnc.load, bundled()) if not op.variant.is_indexer]
    assert len(ops) > 15
    for op in ops:
        assert HeadShard(op, 0, op.variant.heads).op.variant.heads == 1


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("score = s - 2.0 ** -(h + 1) * (q - k)", "`h` starts from 0 in each shard"),
        ("sink = g", "`g` starts from 0 in each shard"),
        ("input x: f32[heads]; sink = x[h // 2]", "`h` starts from 0 in each shard"),
        ("scale = 1 / heads", "this depends on the number of heads"),
        ("mask = window(heads) or heads > 4", "this depends on the number of heads"),
        ("value_dim = 4 * heads", "`value_dim` depends on the number of heads"),
        ("input x: f32[8]; sink = x[h]", "`x` cannot be split by heads along axis 0"),
        ("input x: f32[heads]; sink = x[h] - x[0]", "`x` cannot be split by heads along axis 0"),
        ("input x: f32[heads]; sink = x[0]", "`x` cannot be split by heads along axis 0"),
    ],
)
def test_a_spec_that_a_shard_would_change_is_refused(statement, error):
    with pytest.raises(SpecError, match=error):
        HeadShard(KIT.op(statement, **FIELDS), 0, 2)


def test_wrong_arguments_are_refused_by_name():
    op, lengths = KIT.op(SINK, heads=12, kv_heads=4), KIT.ints([5])
    out, lse = KIT.normal(3, 12, 64), KIT.normal(12, 3)
    for name, call in [
        ("world", lambda: HeadShard(op, 0, 5)),
        ("world", lambda: HeadShard(op, 0, 6)),
        ("rank", lambda: HeadShard(op, 2, 2)),
        ("op", lambda: HeadShard("llama3", 0, 2)),
        ("op", lambda: HeadShard(attnc.load("deepseek_v32_index"), 0, 2)),
        ("sinks", lambda: HeadShard(op, 0, 2).keywords(sinks=KIT.normal(6))),
        ("kv_lens", lambda: split_context([5], 0, 2, 16)),
        ("page", lambda: split_context(lengths, 0, 2, 0)),
        ("part", lambda: gather_heads(lse[0])),
        ("lse", lambda: merge_contexts(out, lse.T)),
        ("group", lambda: merge_contexts(out, lse)),
    ]:
        with pytest.raises(InputError, match=f"^`{name}`: expected"):
            call()


def test_a_context_is_split_into_runs_of_pages():
    end = 2**31 - 1
    lengths = KIT.ints([0, 3, 48, 49, end])
    ranges = torch.stack([split_context(lengths, rank, 3, 16) for rank in range(3)], 1)
    shares = [16, 16, 16, 32, 715827888]
    assert ranges.tolist() == [[[0, n], [n, 2 * n], [2 * n, end]] for n in shares]
