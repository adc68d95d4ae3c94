"""The C entry points of the sparse pipeline, emulated, given the structs that Python packs."""

import ctypes
import struct

import pytest
import torch

from attnc import targets
from attnc.targets.cuda import records
from support.calls import Kit, assert_same_bits, guarded
from support.emulator import EmulatedCuda, EmulatedModule, compile_with, write_for_cpu
from support.toolchains import require

INVALID_VALUE = 1


@pytest.fixture
def kit():
    target = EmulatedCuda("sm_80")
    require(target.toolchain)
    return Kit(target, torch.device("cpu"))


@pytest.fixture
def launched(monkeypatch):
    """The arguments of each of Python's launches."""
    seen, launch = [], EmulatedModule.launch

    def recording(module, arguments, launches):
        seen.append(arguments)
        launch(module, arguments, launches)

    monkeypatch.setattr(EmulatedModule, "launch", recording)
    return seen


class EntryPoints:
    def __init__(self, variant, folder):
        flags = write_for_cpu(targets.get("cuda").sources(variant), "sm_80", folder)
        compile_with(*flags, "-fvisibility=default", "-shared", "-fPIC", "-o", folder / "c.so")
        self._library, self._prefix = ctypes.CDLL(folder / "c.so"), records.prefix(variant)

    def call(self, name, arguments, second=None):
        return getattr(self._library, f"{self._prefix}_{name}")(arguments, second)

    def with_workspace(self, arguments):
        """The arguments with a workspace of the size that C asks for, and a test of its margins."""
        size = ctypes.c_size_t()
        assert self.call("workspace_bytes", arguments, ctypes.byref(size)) == 0
        workspace, assert_intact = guarded(torch.full((size.value // 4,), -1).int(), 77)
        return struct.pack("P", workspace.data_ptr()) + arguments[8:], assert_intact


def moved(record, arguments, field, by):
    packer = record.packer()
    values = list(packer.unpack_from(arguments))
    values[[each.name for each in record.fields].index(field)] += by
    return packer.pack(*values)


def test_c_indexes_in_slices_and_appends_as_python_does(kit, launched, tmp_path):
    op = kit.op(kind="indexer", heads=3, head_dim=32, top=6, kv_dtype="fp8_ds_index")
    c = EntryPoints(op.variant, tmp_path)
    call = kit.call(op, [3, 1, 2], [40, 70, 9], padding=1)
    call = call.but(table=torch.nn.functional.pad(call.table, (0, 2**20), value=-1))
    picks = call.index()
    assert len(launched) == 3, "a launch for each slice"
    expected = picks.clone()
    arguments, assert_intact = c.with_workspace(launched[0])
    picks.fill_(77)
    assert c.call("index", arguments) == 0
    assert_intact()
    assert_same_bits(picks, expected)
    off_a_word = moved(records.of(op.variant, "index"), arguments, "k_page_stride", 2)
    assert c.call("index", off_a_word) == INVALID_VALUE

    k, slots = kit.normal(20, 32, dtype=torch.bfloat16), torch.arange(5, 25)
    cache = torch.zeros_like(call.k)
    expected = op.append(k, None, cache, None, slots)[0].clone()
    cache.zero_()
    assert c.call("append", launched[-1]) == 0
    assert_same_bits(cache, expected)


@pytest.mark.exhaustive
def test_c_splits_a_list_of_records_as_python_does(kit, launched, tmp_path):
    op = kit.op(
        "input picks: i32[tokens, _]; keys = picks; key_block = 64; batch_invariant = true",
        "kv_heads = 1; value_dim = 512; latent = true; kv_dtype = fp8_ds_mla",
        head_dim=576,
    )
    c = EntryPoints(op.variant, tmp_path)
    call = kit.call(op, [2], [2100], picks=kit.ints([[0, 32, 5], [7, -1, 20]]))
    result = call.check()
    expected = tuple(part.clone() for part in result)
    arguments, assert_intact = c.with_workspace(launched[0])
    for part in result:
        part.zero_()
    assert c.call("plan", arguments) == c.call("attention", arguments) == 0
    assert_intact()
    assert_same_bits(result, expected)
    record = records.of(op.variant, "attention")
    for field, by in ("k_cache", 2), ("len1_picks", 2**24):
        assert c.call("attention", moved(record, arguments, field, by)) == INVALID_VALUE
