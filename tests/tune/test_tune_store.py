"""The tuning file, and who reads it."""

import errno
import importlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import attnc
from attnc.call import dispatch
from attnc.cli import app
from attnc.dsl import parse
from attnc.targets.triton import TARGET, runtime
from attnc.tuned import store
from attnc.tuned.meaning import meaning
from attnc.verify import verify

SPEC = "attention a { heads = 2; head_dim = 16; let span = 9; mask = window(span) }"
TUNING = store.Tuning(SPEC, "triton", "cpu", "sm_90", {"short_keys": 32})
TUNED = "Tiling(16, 32,"
# As the first release wrote it.
FORMAT_1 = r"""{"format": 1, "tunings": [{
  "spec": "attention a {\n  heads = 2\n  head_dim = 16\n  mask = window(9)\n}\n",
  "target": "triton", "device": "cpu", "architecture": "sm_90",
  "settings": {"tall_keys": 64, "tall_warps": 4, "tall_warp_rows": 16, "tall_stages": 2,
    "short_keys": 32, "short_warps": 2, "short_stages": 2, "short_waves": 3, "short_rows": 16},
  "ratio": 1.04, "date": "2026-12-25"}]}"""


@pytest.fixture
def loaded(monkeypatch):
    """The Triton sources that have been loaded to run."""
    sources, real = [], runtime.entry_points
    monkeypatch.setattr(
        runtime, "entry_points", lambda text, on: sources.append(text) or real(text, on)
    )
    return sources


def arguments():
    """Of a batch with no requests, for which kernels are loaded and not launched."""
    cache = torch.zeros(1, 16, 2, 16, dtype=torch.bfloat16)
    ints = torch.zeros(1, dtype=torch.int32)
    return cache[0], cache, cache.clone(), ints, ints[:0], ints[:0, None]


def runs_tuned(loaded, spec=SPEC, target="triton", **overrides):
    attnc.compile(spec, target=target, **overrides)(*arguments())
    return TUNED in loaded.pop()


def meaning_of(statements):
    return meaning(parse(f"attention a {{ heads = 2; head_dim = 16; {statements} }}").variant(None))


def test_meaning_ignores_wording_and_nothing_else():
    assert meaning_of("let n = 4 + 5; mask = window(n); page = 16") == meaning_of(
        "mask = 0 <= q - k < 9"
    )
    assert meaning_of("input a: f32[heads]; sink = a[h]") == meaning_of(
        "input unread: i32; input b: f32[2]; sink = b[h]"
    )
    different = [
        *("", "page = 32", "kv_dtype = fp8_e4m3", "mask = window(9)", "mask = window(10)"),
        *("mask = q <= k", "mask = k < q", "scale = 1", "score = 2 * s", "sink = 0"),
        "input a: i32; input b: i32; mask = a < k < b",
        "input a: i32; input b: i32; mask = a < k < a",
        *(f"input picks: i32[tokens, {count}]; keys = picks" for count in (8, 16)),
    ]
    assert len(set(map(meaning_of, different))) == len(different)


@pytest.mark.triton
def test_load_takes_the_schedule_of_its_variant_target_and_device(file, loaded, monkeypatch):
    file.parent.mkdir()
    file.write_text(FORMAT_1)
    assert runs_tuned(loaded) and runs_tuned(loaded, SPEC.replace("span", "tuning"))
    assert not runs_tuned(loaded, span=10)
    assert not runs_tuned(loaded, target=TARGET.tuned({}))
    monkeypatch.setitem(dispatch._FASTEST, "cpu", "triton")
    assert runs_tuned(loaded, target="auto")
    for elsewhere in ("cpu", "NVIDIA H200"), ("sm_90", "sm_80"), ("triton", "cuda"):
        file.write_text(FORMAT_1.replace(*elsewhere))
        assert not runs_tuned(loaded)


@pytest.mark.triton
def test_torchs_operators_take_it_and_no_later_call_reads_the_file(file, loaded):
    importlib.import_module("attnc.torch_ops")
    store.put(file, TUNING)
    spec = SPEC.replace("attention a", "attention only_here")
    torch.ops.attnc.attention(spec, "triton", *arguments(), "", [], [], False)
    file.write_text("damaged")
    torch.ops.attnc.attention(spec, "triton", *arguments(), "", [], [], False)
    assert [TUNED in source for source in loaded] == [True]


@pytest.mark.triton
def test_the_variable_turns_it_off_or_names_a_file_that_must_exist(tmp_path, loaded, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.delenv("ATTNC_TUNING")
    assert not runs_tuned(loaded)
    store.put(tmp_path / "attnc" / "tuning.json", TUNING)
    assert runs_tuned(loaded)
    monkeypatch.setenv("ATTNC_TUNING", "off")
    assert not runs_tuned(loaded)
    monkeypatch.setenv("ATTNC_TUNING", str(tmp_path / "absent.json"))
    with pytest.raises(attnc.InputError, match=r"absent\.json: No such file"):
        runs_tuned(loaded)


@pytest.mark.triton
def test_verify_checks_what_load_would_run(file, loaded):
    store.put(file, TUNING)
    report = verify(parse(SPEC), device="cpu", case="1:3")
    assert report.passed and report.notes == ("with the stored schedule short_keys=32",)
    assert TUNED in loaded.pop()
    assert verify(parse(SPEC), device="cpu", case="1:3", tuned=False).notes == ()
    assert TUNED not in loaded.pop()


@pytest.mark.triton
@pytest.mark.parametrize("knob", ["gone", "short_keys"])
def test_a_stale_knob_stops_its_own_variant_alone_and_is_kept(file, loaded, knob):
    stale = replace(TUNING, settings={knob: 48})
    other = replace(TUNING, spec=SPEC.replace("9", "10"))
    store.put(file, stale)
    store.put(file, other)
    with pytest.raises(attnc.TargetError, match=f"{file} cannot be used: .*`{knob}`"):
        runs_tuned(loaded)
    assert runs_tuned(loaded, span=10) and store.read(file) == [stale, other]


def test_a_write_replaces_its_own_entry_and_keeps_all_else(file):
    theirs = json.loads(FORMAT_1)["tunings"][0] | {"target": "future", "owner": "Ada"}
    file.parent.mkdir()
    file.write_text(json.dumps({"format": 1, "about": "ours", "tunings": [theirs]}))
    file.chmod(0o640)
    link = file.with_name("link.json")
    link.symlink_to(file)
    store.put(link, TUNING)
    renamed = replace(TUNING, spec=SPEC.replace("span", "n"), settings={"short_keys": 128})
    store.put(link, renamed)
    assert store.read(file)[1:] == [renamed]
    store.put(link, replace(TUNING, settings={}))
    assert json.loads(file.read_text()) == {"format": 2, "about": "ours", "tunings": [theirs]}
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o640


def test_writers_at_once_lose_nothing(file):
    tunings = [replace(TUNING, device=f"GPU {number}") for number in range(6)]
    with ThreadPoolExecutor(len(tunings)) as pool:
        list(pool.map(lambda tuning: store.put(file, tuning), tunings))
    assert sorted(store.read(file), key=lambda tuning: tuning.device) == tunings


def test_a_failed_write_leaves_the_old_file(file, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    store.put(file, TUNING)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        store.put(file, replace(TUNING, device="other"))
    assert store.read(file) == [TUNING] and not list(file.parent.glob("*partial"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FORMAT_1[:90], "Unterminated string"),
        ("", "Expecting value"),
        ("[]", "no `format`"),
        (FORMAT_1.replace(": 1,", ": 3,"), "format 3, which needs a newer attnc"),
        ('{"format": 1, "runs": []}', "no list `tunings`"),
        (FORMAT_1.replace('"cpu"', "0"), "entry 1 has no string `device`"),
        (FORMAT_1.replace(": 32", ': "32"'), "`settings` of entry 1"),
        (FORMAT_1.replace("window", "widow"), "`spec` of entry 1"),
        (json.dumps({"format": 1, "tunings": [vars(TUNING)] * 2}), "entries 1 and 2"),
    ],
)
def test_a_damaged_file_is_an_error_and_is_never_overwritten(file, loaded, text, message):
    file.parent.mkdir()
    file.write_text(text)
    for use in lambda: runs_tuned(loaded), lambda: store.put(file, TUNING):
        with pytest.raises(attnc.InputError, match=f"{file}: .*{message}"):
            use()
    assert file.read_text() == text


def test_gen_uses_it_only_when_asked(file, tmp_path):
    (tmp_path / "a.attn").write_text(SPEC)

    def gen(*options):
        line = ["gen", str(tmp_path / "a.attn"), "--target", "triton", "-o", str(tmp_path)]
        result = CliRunner().invoke(app, [*line, *options], catch_exceptions=False)
        written = result.exit_code == 0 and (tmp_path / "triton" / "a.py").read_text()
        return result.exit_code, bool(written) and TUNED in written, result.stderr

    assert gen("--tuned")[0] == 1 and "there is no tuning file" in gen("--tuned")[2]
    store.put(file, replace(TUNING, device="NVIDIA H100"))
    assert gen() == (0, False, "")
    assert gen("--tuned") == (0, True, "a: tuned on triton for NVIDIA H100 (sm_90)\n")
    assert gen("--tuned", "--set", "span=3") == (0, False, "a: no stored schedule, so not tuned\n")
    store.put(file, replace(TUNING, device="NVIDIA H200", settings={"gone": 1}))
    assert "pick one with --device" in gen("--tuned")[2]
    assert gen("--tuned", "--device", "h100")[:2] == (0, True)
    assert "no knob `gone`" in gen("--tuned", "--device", "H200")[2]
    assert "no device like `A100`" in gen("--tuned", "--device", "A100")[2]
    assert gen("--device", "H100")[0] == 2


@pytest.mark.parametrize(
    ("asked", "device"),
    [("L4", "NVIDIA L4"), ("l40", "NVIDIA L40S"), ("NVIDIA H200", "NVIDIA H200")],
)
def test_a_device_whose_name_is_part_of_another_s_can_be_picked(file, tmp_path, asked, device):
    (tmp_path / "a.attn").write_text(SPEC)
    for name in "NVIDIA L40S", "NVIDIA L4", "NVIDIA H200 NVL", "NVIDIA H200":
        store.put(file, replace(TUNING, device=name))
    line = ["gen", str(tmp_path / "a.attn"), "--target", "triton", "-o", str(tmp_path), "--json"]
    result = CliRunner().invoke(app, [*line, "--tuned", "--device", asked])
    assert [each["device"] for each in json.loads(result.stdout)["tuned"]] == [device]


@pytest.mark.triton
def test_a_stored_schedule_is_not_the_dense_calls(file, loaded):
    store.put(file, TUNING)
    assert verify(parse(SPEC), device="cpu", case="1:3/dense").passed
    attnc.compile(SPEC, target="triton").dense(*torch.zeros(3, 0, 2, 1, 16, dtype=torch.bfloat16))
    assert [TUNED in source for source in loaded] == [False, False]
