"""What an indexer's call refuses, and that the judge of its picks refuses wrong ones."""

import pytest
import torch

import attnc
from attnc import dsl
from attnc.verify import verify
from attnc.verify.picks import judge
from support.calls import Kit

KIT = Kit("reference", torch.device("cpu"))


def call_of(**fields):
    op = KIT.op("input sums: f32[_]", kind="indexer", top=3, score="sums[k]", **fields)
    return KIT.call(op, [1], [6], padding=1, sums=KIT.floats([5, 1, 4, 4, 4, -torch.inf]))


@pytest.mark.parametrize(
    ("picks", "fault"),
    [
        ([[0, 2, 3], [-1] * 3], ""),
        ([[0, 1, 2], [-1] * 3], "holds key 1 with the sum 1 and not key 3"),
        ([[0, 2, 4], [-1] * 3], "holds key 4 and not key 3, which ties"),
        ([[0, 2, 5], [-1] * 3], "holds key 5, which the row does not see"),
        ([[0, 2, 6], [-1] * 3], "holds key 6, which the row does not see"),
        ([[0, 2, 2], [-1] * 3], "rising order"),
        ([[0, 2, -1], [-1] * 3], "has 2 picks, expected 3"),
        ([[0, 2, 3], [0, -1, -1]], "a padding row"),
    ],
)
def test_the_judge(picks, fault):
    call = call_of()
    call.k.fill_(1)
    q, k, _, *lengths = call.arguments
    found = judge(call.op.variant, KIT.ints(picks), q, k, *lengths, inputs=call.keywords).fault
    assert fault in found and bool(found) == bool(fault)


def test_the_cache_may_leave_out_its_one_head():
    call = call_of()
    assert isinstance(call.op, attnc.Indexer)
    assert call.but(k=call.k[:, :, 0]).index().tolist() == [[0, 2, 3], [-1] * 3]


@pytest.mark.parametrize(
    ("changes", "keywords", "message"),
    [
        ({"k": torch.zeros(3, 8, 64).bfloat16()}, {}, r"`k_cache`: expected shape .*page=16"),
        ({"k": [1]}, {}, "`k_cache`: expected a torch tensor"),
        ({"table": None}, {}, "an indexer's cache is paged"),
        ({}, {"out": torch.zeros(2, 4).int()}, r"`out`: expected shape \[tokens=2, top=3\]"),
        ({}, {"out": torch.zeros(2, 3).long()}, "`out`: expected dtype torch.int32"),
        ({}, {"key_range": None}, "`key_range`: .* an unknown name"),
        ({"kv_lens": KIT.ints([33])}, {"check": True}, "`kv_lens`: expected at most 32 keys"),
    ],
)
def test_a_wrong_argument(changes, keywords, message):
    with pytest.raises(attnc.InputError, match=message):
        call_of().but(**changes).index(**keywords)


def test_a_cache_with_scales_must_keep_them_aligned_and_its_pages_whole():
    call = call_of(kv_dtype="fp8_ds_index")
    assert call.but(k=call.k.view(torch.float8_e4m3fn)).index().tolist()[0] == [0, 2, 3]
    shifted = torch.zeros(call.k.numel() + 1, dtype=torch.uint8)[1:].view(call.k.shape)
    with pytest.raises(attnc.InputError, match="multiples of 4"):
        call.but(k=shifted).index()
    with pytest.raises(attnc.InputError, match="each page as one run"):
        call.but(k=torch.zeros(3, 16, 1, 72, dtype=torch.uint8)[..., :68]).index()


def test_an_indexer_is_not_attention():
    op = call_of().op
    with pytest.raises(attnc.InputError, match="takes no plan"):
        call_of().plan()
    with pytest.raises(attnc.InputError, match=r"use attnc\.Indexer"):
        attnc.Op(op.variant)
    with pytest.raises(attnc.InputError, match="options that an indexer has, got 'splits'"):
        verify("deepseek_v32_index", target="reference", case="1:9/splits=2")


def test_top_is_a_field_only_of_indexers():
    program = dsl.parse("""
        indexer i { heads = 2; head_dim = 8; top = 4 }
        def near = window(4 * top)
        indexer j extends i { top = 2 * super.top; mask = near }
        attention a { heads = 2; head_dim = 8; let top = 5; mask = window(top) }
    """)
    assert [program.variant(name).top for name in "ija"] == [4, 8, None]
    assert program.variant("j", {"top": 3}).top == 3
    assert "let top = 7" in program.variant("a", {"top": 7}).listing
    with pytest.raises(attnc.SpecError, match="a `def` sees no `let`"):
        program.variant("a", {"top": 7, "sink": "1.0 if near else 0.0"})
    with pytest.raises(attnc.SpecError, match="`top` is already a field of the indexer `i`"):
        dsl.parse("def top = 5; indexer i { heads = 2; head_dim = 8; top = 4 }")
