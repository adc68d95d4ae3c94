"""Loading, choosing a target, plans, empty batches and `check=True`."""

import math
import subprocess
import sys

import pytest
import torch

import attnc
from attnc import InputError, SpecError, TargetError, targets
from attnc.specs import bundled

SPEC = """
attention local {
  heads = 2; kv_heads = 1; head_dim = 16; page = 4; dtype = f32
  let span = 6
  mask = window(span)
}
attention sparse extends local { input picks: i32[tokens, 2]; keys = picks; mask = causal }
attention by_head extends local { mask = window(span) or h == 1 }
attention dynamic extends local { input width: i32; mask = window(width) }
"""


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def arguments(**changes):
    random = torch.Generator().manual_seed(0)
    return {
        "q": torch.randn(4, 2, 16, generator=random),
        "k_cache": torch.randn(8, 4, 1, 16, generator=random),
        "v_cache": torch.randn(8, 4, 1, 16, generator=random),
        "cu_q_lens": ints(0, 1, 4),
        "kv_lens": ints(14, 9),
        "block_table": ints([0, 1, 2, 3], [4, 5, 6, -1]),
    } | changes


class Recording:
    """The reference, keeping what each entry point was given."""

    name = "recording"

    def __init__(self):
        self.calls = []

    def plan_inputs(self, variant):
        return tuple(declared.name for declared in variant.inputs)

    def kernels(self, variant, on):
        self.inner = targets.get("reference").kernels(variant, on)
        return self

    def plan(self, *positional, **keywords):
        return "work"

    def attention(self, *positional, **keywords):
        self.calls.append(keywords)
        return self.inner.attention(*positional, **keywords)


@pytest.fixture(scope="module")
def op():
    return attnc.compile(SPEC, "local", target="reference")


def test_load_takes_a_bundled_name_or_a_file_with_overrides():
    by_name = attnc.load("gpt_oss_local", heads=8, kv_heads=1, span=64)
    path = bundled()["gpt_oss_local"]
    by_file = attnc.load(path, "gpt_oss_local", target="reference", heads=8, kv_heads=1, span=64)
    assert by_name.variant.listing == by_file.variant.listing
    assert (by_name.variant.heads, by_name.target, by_file.target) == (8, "auto", "reference")


@pytest.mark.parametrize(
    ("spec", "error", "text"),
    [
        ("lama3", SpecError, "did you mean `llama3`?"),
        ("nowhere/at_all.attn", SpecError, "is neither a file nor a bundled variant"),
        (SPEC, SpecError, "use attnc.compile"),
        (3, InputError, "expected a path or a bundled variant's name"),
    ],
    ids=["typo", "missing", "text", "number"],
)
def test_load_explains_what_it_cannot_find(spec, error, text):
    with pytest.raises(error) as caught:
        attnc.load(spec)
    assert text in str(caught.value)


def test_an_absent_target_is_refused_and_never_replaced():
    for name in "tritn", None:
        with pytest.raises(TargetError, match=r"there is no target .*reference, .*triton"):
            attnc.load("llama3", target=name)


def test_a_new_folder_is_a_new_target(tmp_path):
    (tmp_path / "fifth").mkdir()
    (tmp_path / "fifth" / "__init__.py").write_text("TARGET = 'found'")
    code = (
        f"from attnc import targets; targets.__path__.append({str(tmp_path)!r});"
        "print('fifth' in targets.names(), targets.get('fifth'))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True found\n"


def test_auto_is_the_reference_on_the_cpu_and_refuses_other_devices(op):
    auto = attnc.compile(SPEC, "local")
    assert torch.equal(auto(**arguments()), op(**arguments()))
    with pytest.raises(TargetError, match="no target of this release runs on meta"):
        auto(**{name: value.to("meta") for name, value in arguments().items()})


@pytest.mark.parametrize(("tokens", "requests"), [(0, 0), (0, 2), (3, 0)])
def test_an_empty_batch_is_all_padding(target, device, tokens, requests):
    op = attnc.compile(SPEC, "local", target=target)
    call = arguments(
        q=torch.ones(tokens, 2, 16),
        cu_q_lens=torch.zeros(requests + 1, dtype=torch.int32),
        kv_lens=torch.zeros(requests, dtype=torch.int32),
        block_table=torch.zeros(requests, 0, dtype=torch.int32),
        out=torch.full((tokens, 2, 16), math.nan),
    )
    call = {name: value.to(device) for name, value in call.items()}
    for plan in None, op.plan(call["cu_q_lens"], call["kv_lens"], tokens=tokens, max_q_len=0):
        out, lse = op(**call, plan=plan, return_lse=True, check=True)
        assert out is call["out"] and not out.any()
        assert lse.shape == (2, tokens) and (lse == -math.inf).all()


def test_a_plan_serves_only_its_own_op_and_is_refreshed_for_its_own_shapes(op):
    call = arguments()
    lengths = call["cu_q_lens"], call["kv_lens"]
    ranges = ints([0, 9], [0, 9])
    others = attnc.compile(SPEC, "local").plan(*lengths, tokens=4)
    with pytest.raises(InputError, match=r"`plan`: .*one made by another"):
        op(**call, plan=others)
    for plan, text in [
        (others, "one made by another"),
        (op.plan(*lengths, tokens=8), "tokens=4, got one for tokens=8"),
        (op.plan(ints(0, 4), ints(9), tokens=4), "requests=2, got one for requests=1"),
    ]:
        with pytest.raises(InputError, match=f"`out`: .*{text}"):
            op.plan(*lengths, tokens=4, out=plan)
    with pytest.raises(InputError, match=r"`key_range`: .*pass the range to the call too"):
        op(**call, plan=op.plan(*lengths, tokens=4, key_range=ranges))
    plain = op.plan(*lengths, tokens=4)
    with pytest.raises(InputError, match="splits=2, got one for splits=None"):
        op.plan(*lengths, tokens=4, splits=2, out=plain)


def test_other_splits_than_the_plans_plan_afresh():
    recording = Recording()
    op, call = attnc.compile(SPEC, "local", target=recording), arguments()
    plan = op.plan(call["cu_q_lens"], call["kv_lens"], tokens=4, splits=2, max_q_len=3)
    for splits in None, 2, 5:
        op(**call, plan=plan, splits=splits)
    given = [(each.get("plan"), each["splits"], each["max_q_len"]) for each in recording.calls]
    assert given == [(plan.work, 2, 3), (plan.work, 2, 3), (None, 5, 3)]


UNPAGED = {"k_cache": torch.ones(23, 1, 16), "v_cache": torch.ones(23, 1, 16), "block_table": None}
FREED = ints([-1, -1, 2, 3], [4, 5, 6, -1])


@pytest.mark.parametrize(
    ("name", "changes", "text"),
    [
        ("local", {"cu_q_lens": ints(1, 2, 4)}, "`cu_q_lens`: expected a first entry of 0, got 1"),
        ("local", {"cu_q_lens": ints(0, 3, 2)}, "got cu_q_lens[1] = 3 and then 2"),
        ("local", {"cu_q_lens": ints(0, 1, 5)}, "a last entry of at most tokens=4, got 5"),
        ("local", {"kv_lens": ints(14, -1)}, "got kv_lens[1] = -1"),
        ("local", {"kv_lens": ints(17, 9)}, "at most 16 keys, as `block_table` has 4 columns of 4"),
        ("local", {"max_q_len": 2}, "`max_q_len`: expected at least 3, the rows of request 1"),
        ("local", {"kv_lens": ints(14, 13)}, "got block_table[1, 3] = -1 for key 12"),
        ("local", {"block_table": ints([0, 1, 8, 3], [4, 5, 6, 7])}, "block_table[0, 2] = 8"),
        ("local", {"block_table": FREED, "kv_lens": ints(13, 9)}, "[0, 1] = -1 for key 7"),
        ("by_head", {"block_table": FREED}, "block_table[0, 0] = -1 for key 0"),
        ("sparse", {"block_table": FREED, "picks": ints([9, 5], *[[0, 1]] * 3)}, "for key 5"),
        ("local", UNPAGED | {"kv_starts": ints(0, 15)}, "23 rows of `k_cache`, got rows 15 to 23"),
        ("local", UNPAGED | {"kv_starts": ints(-1, 14)}, "got rows -1 to 12"),
    ],
)
def test_check_finds_wrong_metadata_before_writing(name, changes, text):
    out = torch.full((4, 2, 16), math.nan)
    with pytest.raises(InputError) as caught:
        attnc.compile(SPEC, name)(**arguments(**changes), out=out, check=True)
    assert text in str(caught.value)
    assert out.isnan().all()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("local", {"block_table": FREED}),
        ("local", {"cu_q_lens": ints(0, 0, 3), "block_table": ints([-1] * 4, [4, 5, 6, -1])}),
        ("by_head", {"block_table": FREED, "key_range": ints([8, 99], [0, 9])}),
        ("sparse", {"block_table": FREED, "picks": ints([9, -1], *[[0, 14]] * 3)}),
        ("local", UNPAGED | {"kv_starts": ints(0, 20), "key_range": ints([8, 14], [0, 3])}),
    ],
)
def test_check_allows_keys_that_no_query_sees_to_be_absent(name, changes):
    assert attnc.compile(SPEC, name)(**arguments(**changes), check=True).isfinite().all()
