"""The command's output and exit statuses."""

import errno
import json
import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from typer.testing import CliRunner

from attnc import TargetError, targets
from attnc.cli import app
from attnc.dsl import parse
from attnc.specs import bundled
from attnc.verify.run import choose_device

SPEC = """
attention full { heads = 2; head_dim = 16 }
attention local extends full { let span = 9; mask = window(span) }
"""
WITHOUT_TORCH = """
import runpy, sys
sys.modules["torch"] = sys.modules["triton"] = None
runpy.run_module("attnc", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("two.attn").write_text(SPEC)
    Path("bad.attn").write_text("attention bad {\n  heads = 2; head_dims = 16\n}\n")


def run(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert "Traceback" not in result.output
    return result


def as_json(line, status=0):
    result = run(f"{line} --json")
    answer = json.loads(result.stdout)
    assert (result.exit_code, answer["ok"]) == (status, status == 0)
    return answer


def names(line):
    return [variant["name"] for variant in as_json(line)["variants"]]


def test_a_spec_is_a_file_a_folder_or_a_bundled_name():
    Path("bad.attn").write_text("def near(n) = abs(q - k) < n")
    assert names("check two.attn gpt_oss_local") == ["full", "local", "gpt_oss_local"]
    assert names("check .") == ["full", "local"]
    assert names("check . llama3 --name local") == ["local"]
    Path("llama3").mkdir()
    assert names("check llama3") == ["llama3"]


def test_every_bundled_spec_checks():
    result = CliRunner().invoke(app, ["check", *bundled()])
    assert result.exit_code == 0
    assert [line.split()[:2] for line in result.stdout.splitlines()] == [
        ["ok", name] for name in bundled()
    ]


@pytest.mark.parametrize("field", ["kv_dtype", "v_dtype"])
def test_check_names_each_caches_format(field):
    line = f"check llama3 --set {field}=nvfp4"
    (found,) = as_json(line)["variants"]
    keys = "nvfp4" if field == "kv_dtype" else "bf16"
    assert (found["kv_dtype"], found["v_dtype"]) == (keys, "nvfp4")
    assert "bf16/nvfp4," in run(line).stdout


def test_check_goes_on_after_a_bad_spec():
    result = run("check bad.attn two.attn")
    assert result.exit_code == 1 and "local" in result.stdout
    assert "bad.attn:2:14" in result.stderr and "^^^" in result.stderr
    (error,) = as_json("check bad.attn two.attn", 1)["errors"]
    assert [error[key] for key in ("type", "file", "line", "column", "remedy")] == [
        *("SpecError", "bad.attn", 2, 14, "did you mean `head_dim`?")
    ]


def test_set_reaches_the_blocks_that_have_the_name():
    variants = as_json("check two.attn --set span=3 --set heads=8 --set dtype=f16")["variants"]
    assert [(each["heads"], each["dtype"]) for each in variants] == [(8, "f16")] * 2


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("check missing.attn", "neither a file nor a bundled variant"),
        ("check empty", "holds no .attn file"),
        ("check blank.attn", "no `attention` block in blank.attn"),
        ("check two.attn --name locl", "did you mean `local`?"),
        ("check two.attn --set spn=3", "did you mean `span`?"),
        ("gen two.attn -o two.attn/below", "two.attn: Not a directory"),
        ("gen two.attn bad.attn -o out", "did you mean `head_dim`?"),
        ("verify bad.attn", "did you mean `head_dim`?"),
        ("verify two.attn --device cuda:99", "there is no device cuda:99"),
    ],
)
def test_what_the_user_can_mend_exits_with_1(line, text):
    Path("empty").mkdir()
    Path("blank.attn").write_text("# nothing\n")
    result = run(line)
    assert result.exit_code == 1 and text in result.stderr
    assert as_json(line, 1)["errors"]
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "line",
    [
        "check",
        "check two.attn --set span",
        "gen two.attn",
        "gen two.attn -o out --target tritn",
        "gen two.attn -o out --target reference",
        "verify two.attn --case 1:5/splits",
        "verify two.attn --device gpu",
        "verify two.attn --arch sm_1",
        "verify two.attn --arch sm_90 --case 1:5",
        "verify two.attn --jobs 0",
    ],
)
def test_wrong_usage_exits_with_2(line):
    result = run(line)
    assert result.exit_code == 2 and "Usage" in result.output


def test_gen_writes_what_the_target_runs():
    files = as_json("gen two.attn two.attn --name local --set span=5 -o out")["files"]
    triton, variant = targets.get("triton"), parse(SPEC).variant("local", {"span": 5})
    written = {path.name: path.read_text() for path in Path("out/triton").iterdir()}
    sources = triton.sources(variant) | triton.backward_sources(variant)
    assert written == sources | triton.shared_sources()
    assert sorted(files) == sorted(str(path) for path in Path("out").glob("*/*"))


def test_gen_refuses_variants_that_would_share_a_file():
    (shared,) = targets.get("triton").shared_sources()
    for name, text in [
        ("full", "different variants named `full`"),
        ("FULL", "`FULL` and `full` would both be written"),
        (Path(shared).stem, "and the shared operations would both be written"),
    ]:
        Path("other.attn").write_text(f"attention {name} {{ heads = 4; head_dim = 16 }}")
        result = run("gen two.attn other.attn -o out")
        assert result.exit_code == 1 and text in result.stderr
        assert not Path("out").exists()


@pytest.mark.parametrize(
    ("name", "target", "hidden"),
    [("torch", "triton", "torch"), ("typing", "pallas", "typing"), ("stdint", "cuda", "stdint.h")],
)
def test_gen_refuses_a_block_that_would_hide_what_its_source_needs(name, target, hidden):
    Path("other.attn").write_text(f"attention {name} {{ heads = 4; head_dim = 16 }}")
    result = run(f"gen other.attn --target {target} -o out")
    assert result.exit_code == 1 and f"hide the `{hidden}` that" in result.stderr
    assert not Path("out").exists()


def test_gen_changes_nothing_if_one_file_cannot_be_written():
    Path("out/triton/local.py").mkdir(parents=True)
    Path("out/triton/full.py").write_text("# Generated by attnc.")
    result = run("gen two.attn -o out")
    assert result.exit_code == 1 and "local.py: Is a directory" in result.stderr
    assert sorted(path.name for path in Path("out/triton").iterdir()) == ["full.py", "local.py"]
    assert Path("out/triton/full.py").read_text() == "# Generated by attnc."


def everything_here():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("fsync", OSError(errno.ENOSPC, "No space left on device")),
        ("replace", PermissionError(errno.EACCES, "Permission denied")),
        ("replace", KeyboardInterrupt()),
    ],
    ids=["full-disk", "file-in-use", "interrupted"],
)
def test_gen_that_fails_midway_leaves_earlier_output_whole(step, error, monkeypatch):
    assert run("gen two.attn --name local --target triton -o out").exit_code == 0
    before, calls, real = everything_here(), count(1), getattr(os, step)

    def fail_once(*arguments):
        if next(calls) == 5:
            raise error
        return real(*arguments)

    monkeypatch.setattr(os, step, fail_once)
    assert run("gen two.attn --set span=5 --target triton --target cuda -o out").exit_code != 0
    assert next(calls) > 5 and everything_here() == before


def test_gen_writes_nothing_through_a_link():
    Path("elsewhere").mkdir()
    Path("elsewhere/mine.py").write_text("mine")
    Path("out/triton").mkdir(parents=True)
    Path("out/triton/full.py").symlink_to("../../elsewhere/mine.py")
    Path("out/cuda").symlink_to("../elsewhere")
    before = everything_here()
    for target, link in ("cuda", "out/cuda"), ("triton", "out/triton/full.py"):
        result = run(f"gen two.attn -o out --target {target}")
        assert result.exit_code == 1 and f"{link}: This link leads out of out" in result.stderr
        assert everything_here() == before


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("gen two.attn -o out", "out/triton/local.py"),
        ("gen two.attn -o out", "out/sycl/shared_ops.h"),
        ("explain llama3 -o out/mask.svg", "out/mask.svg"),
        ("explain llama3 -o out/mask.png", "out/mask.png"),
    ],
)
def test_only_what_attnc_wrote_is_replaced(line, file):
    Path(file).parent.mkdir(parents=True)
    Path(file).write_text("# Mine, and not Generated by attnc at all\n")
    before, result = everything_here(), run(line)
    assert result.exit_code == 1 and f"{file}: attnc did not write this file" in result.stderr
    assert everything_here() == before

    Path(file).unlink()
    assert run(line).exit_code == 0
    before = Path(file).read_bytes()
    assert run(f"{line} --set heads=64".replace("llama3", "mistral")).exit_code == 0
    assert Path(file).read_bytes() != before or "shared_ops" in file


def test_gen_knows_an_indexers_files_for_its_own():
    assert [run("gen deepseek_v32_index -o out").exit_code for _ in range(2)] == [0, 0]


@pytest.mark.lengthy
@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="needs files with no name")
@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_killed_gen_leaves_nothing_hidden_and_the_next_leaves_nothing(step):
    line = "gen two.attn --target triton -o out"
    files = set(map(Path, as_json(line)["files"]))
    dying = f"import os, attnc.cli; os.{step} = lambda *_: os._exit(9); attnc.cli.main()"
    assert subprocess.run([sys.executable, "-c", dying, *line.split()]).returncode == 9
    left = set(Path("out/triton").iterdir()) - files
    assert [path.suffix for path in left] == [".attnc-partial"] * (step == "replace")
    assert not any(path.name.startswith(".") for path in left)
    assert run(line).exit_code == 0 and set(Path("out/triton").iterdir()) == files


def test_gen_warns_of_what_is_doubtful():
    result = run("gen two.attn --name local --set span=8.5 --target triton -o out")
    assert result.exit_code == 0 and "warning: two.attn:3:53: `window` counts keys" in result.stderr


@pytest.mark.lengthy
def test_only_running_kernels_needs_torch():
    def without_torch(line):
        command = [sys.executable, "-c", WITHOUT_TORCH, *line.split()]
        return subprocess.run(command, capture_output=True, text=True)

    assert without_torch("gen gpt_oss_local -o out").returncode == 0
    assert Path("out/triton/gpt_oss_local.py").exists()
    refused = without_torch("verify gpt_oss_local")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "needs PyTorch: pip install" in refused.stderr
    assert "none without PyTorch" in without_torch("doctor").stdout


@pytest.mark.triton
def test_verify_says_where_it_ran():
    result = run("verify two.attn --name local --target triton --device cpu --case 3:12/splits=2")
    assert result.exit_code == 0
    assert result.stdout.startswith("ok    local  triton  ran on the CPU: 1 case, worst error")


@pytest.mark.cuda
@pytest.mark.parametrize("line", ["gen two.attn -o out", "verify two.attn --case 1:5"])
def test_a_target_that_cannot_serve_is_skipped_unless_it_was_named(line):
    line += " --name full --set dtype=f16"
    answer = as_json(line)
    (skipped,) = (each for each in answer["skipped"] if "f16" in each["reason"])
    assert (skipped["variant"], skipped["target"]) == ("full", "pallas")
    assert "triton" in str(answer.get("files") or answer["reports"])
    assert f"skipped pallas: {skipped['reason']}" in run(line).stderr
    assert not Path("out/pallas").exists()
    assert as_json(f"{line} --target pallas", 1)["errors"][0]["type"] == "TargetError"


@pytest.mark.triton
def test_verify_skips_a_missing_toolchain_but_needs_one(monkeypatch):
    def missing():
        raise TargetError("install it")

    others = [name for name in targets.names() if name not in ("reference", "triton")]
    for name in others:
        monkeypatch.setattr(targets.get(name), "toolchain", missing)
    result = run("verify two.attn --case 1:5")
    assert result.exit_code == 0
    assert sorted(result.stderr.splitlines()) == [f"skipped {name}: install it" for name in others]
    monkeypatch.setattr(targets.get("triton"), "toolchain", missing)
    assert as_json("verify two.attn --case 1:5", 1)["errors"][0]["message"] == "install it"


def test_pallas_is_verified_on_the_cpu_beside_a_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    pallas = targets.get("pallas")
    assert choose_device(None, pallas).type == "cpu"
    with pytest.raises(TargetError, match="does not run on cuda; use --device cpu"):
        choose_device("cuda", pallas)


@pytest.mark.triton
def test_verify_can_only_build():
    (report,) = as_json("verify two.attn --name full --target triton --arch sm_90")["reports"]
    assert (report["reach"], report["device"]) == ("only built", "sm_90")
    assert report["cases"] > 0


@pytest.mark.lengthy
def test_workers_report_what_one_process_does():
    line = "verify two.attn --target reference --device cpu --seed 3"
    alone, together = (as_json(f"{line} --jobs {jobs}")["reports"] for jobs in (1, 2))
    assert [report["variant"] for report in together] == ["full", "local"]
    for a, b in zip(alone, together, strict=True):
        assert (a["cases"], a["worst"], a["notes"]) == (b["cases"], b["worst"], b["notes"])
        assert "on the CPU a case is large in one way" in a["notes"][0]


@pytest.mark.cuda
def test_doctor_tries_each_target():
    found = {target["name"]: target for target in as_json("doctor")["targets"]}
    assert found.keys() == set(targets.names())
    assert "cpu" in found["triton"]["runs_on"] and "sm_90" in found["triton"]["builds_for"]
    assert not found["reference"]["generates"]


@pytest.mark.cuda
def test_doctor_reports_a_cache_that_cannot_be_written(monkeypatch):
    monkeypatch.setenv("ATTNC_CACHE_DIR", "two.attn/cache")
    assert "Not a directory; set ATTNC_CACHE_DIR" in run("doctor").stdout
