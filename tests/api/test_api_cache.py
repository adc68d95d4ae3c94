"""The build cache, against real processes."""

import py_compile
import subprocess
import sys
from pathlib import Path

import pytest

from attnc import TargetError
from attnc.targets import cache

# Says "ready" and waits for a line; then builds, logging each build. With "hang" it stops halfway.
BUILDER = """
import sys, time
from attnc.targets.cache import cached

key, log, mode = sys.argv[1:]

def build(folder):
    with open(log, "a") as file:
        file.write("built\\n")
    (folder / "a").write_text("first half")
    if mode == "hang":
        print("halfway", flush=True)
    time.sleep(600 if mode == "hang" else 0.3)
    (folder / "b").write_text("second half")

print("ready", flush=True)
input()
folder = cached([key], build)
print(folder, (folder / "a").read_text(), (folder / "b").read_text())
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def start(tmp_path):
    started = []

    def start(count=1, key="key", mode="finish"):
        command = [sys.executable, "-c", BUILDER, key, str(tmp_path / "log"), mode]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes = [subprocess.Popen(command, **pipes) for _ in range(count)]
        started.extend(processes)
        assert all(process.stdout.readline() == "ready\n" for process in processes)
        for process in processes:
            print(file=process.stdin, flush=True)
        if mode == "hang":
            assert processes[0].stdout.readline() == "halfway\n"
        return processes

    yield start
    for process in started:
        with process:
            process.kill()


def write(folder):
    (folder / "sub").mkdir()
    (folder / "sub" / "kernel").write_text("binary")


def refuse(folder):
    raise AssertionError("built again")


def test_a_key_is_built_once_and_its_parts_stay_apart():
    folder = cache.cached(["ab", "c"], write)
    (folder / "bytecode").write_text("added later")
    assert cache.cached(["ab", "c"], refuse) == folder
    assert cache.cached(["a", "bc"], write) != folder


@pytest.mark.lengthy
def test_eight_processes_at_once_share_one_build(start, tmp_path):
    outputs = {process.communicate(timeout=60)[0] for process in start(8)}
    assert outputs == {f"{cache.cached(['key'], refuse)} first half second half\n"}
    assert (tmp_path / "log").read_text() == "built\n"


@pytest.mark.lengthy
def test_a_waiting_process_takes_over_from_a_killed_builder(start, root):
    (victim,) = start(mode="hang")
    (waiting,) = start()
    with pytest.raises(subprocess.TimeoutExpired):
        waiting.wait(timeout=1)
    victim.kill()
    assert waiting.communicate(timeout=60)[0].endswith("first half second half\n")
    assert len(list(root.rglob("a"))) == 1


def test_any_build_sweeps_up_after_a_dead_builder_but_not_a_live_one(start, root):
    (builder,) = start(key="abandoned", mode="hang")
    cache.cached(["one"], write)
    assert list(root.rglob("a"))
    builder.kill()
    builder.wait()
    cache.cached(["two"], write)
    assert not list(root.rglob("a"))


def test_a_failed_build_leaves_nothing(root):
    def fail(folder):
        write(folder)
        raise OSError("the compiler's own error")

    with pytest.raises(OSError, match="the compiler's own error"):
        cache.cached(["key"], fail)
    assert not list(root.rglob("kernel"))
    assert (cache.cached(["key"], write) / "sub" / "kernel").exists()


@pytest.mark.parametrize("file", ["sub/kernel", ".manifest.json"])
@pytest.mark.parametrize("damage", ["truncated", "overwritten", "missing"])
def test_a_damaged_entry_is_rebuilt(file, damage):
    folder = cache.cached(["key"], write)
    whole = (folder / file).read_bytes()
    if damage == "missing":
        (folder / file).unlink()
    else:
        (folder / file).write_bytes(whole[:3] if damage == "truncated" else b"\xff" * len(whole))
    assert cache.cached(["key"], write) == folder
    assert (folder / file).read_bytes() == whole


def test_a_manifest_of_no_files_is_damage():
    folder = cache.cached(["key"], write)
    (folder / ".manifest.json").write_text("{}")
    (folder / "sub" / "kernel").unlink()
    assert (cache.cached(["key"], write) / "sub" / "kernel").exists()


def test_truncated_bytecode_is_never_read():
    runtime = pytest.importorskip("attnc.targets.pallas.runtime")
    load, source = runtime.load.__wrapped__, "ANSWER = 42"
    bytecode = Path(py_compile.compile(load(source).__file__))
    bytecode.write_bytes(bytecode.read_bytes()[:20])
    assert load(source).ANSWER == 42


def test_a_build_keeps_what_others_put_in_the_folder(root):
    others = [root / name / "notes" for name in ("partial/thesis", "locks/mine", "0" * 32)]
    for file in others:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    cache.cached(["key"], write)
    assert [file.read_text() for file in others] == ["mine"] * 3


def test_an_unwritable_root_says_what_to_set(root):
    root.write_text("a file, which not even the superuser can make a folder in")
    with pytest.raises(TargetError, match=f"build cache at {root}: .*Set ATTNC_CACHE_DIR"):
        cache.cached(["key"], refuse)


def test_the_root_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("ATTNC_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.root() == tmp_path / "xdg" / "attnc"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache.root() == tmp_path / ".cache" / "attnc"
