"""Installed outside the checkout, from a wheel, from a git URL or editable, the command works."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from attnc.integrations.vllm import register

ROOT = Path(__file__).parents[2]
LINKED = sorted(path.name for path in (ROOT / "attnc").iterdir() if path.is_symlink())
FOLDERS = {"attnc": "attnc", **{f"attnc.{name}": name for name in LINKED}}
LITTER = shutil.ignore_patterns("__pycache__", ".*")


def run(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree's package, so that a build leaves nothing here."""
    source = tmp_path_factory.mktemp("source")
    for folder in FOLDERS.values():
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=LITTER)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", "init", "--quiet", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *author, "-c", "commit.gpgsign=false", "commit", "-qm", "Snapshot", cwd=source)
    return source


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source distribution, so that must be whole too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=source)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_holds_every_source_file_and_nothing_else(source, wheel):
    expected = {
        Path(*package.split("."), path.relative_to(source / folder)).as_posix()
        for package, folder in FOLDERS.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert {"attnc/py.typed", "attnc/specs/llama3.attn"} <= expected


def test_the_wheel_announces_its_vllm_plugin(wheel):
    (installed,) = metadata.distributions(path=[str(wheel)])
    (plugin,) = installed.entry_points.select(group="vllm.general_plugins")
    assert plugin.load() is register


def install(requirement, home):
    """A new environment with attnc alone installed. Returns its folder of programs.

    It borrows this one's packages by a path file. Path files in a borrowed folder are not run,
    so an editable install of the checkout stays out of it.
    """
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    site = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=home)
    Path(site.strip(), "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run(python, "-m", "pip", "install", *options, requirement, cwd=home)
    return home / "bin"


@pytest.mark.slow(but={"origin": ["wheel"]})
@pytest.mark.parametrize("origin", ["wheel", "git", "editable"])
def test_gen_and_verify_work_outside_the_checkout(request, origin, tmp_path):
    if origin == "wheel":
        requirement = request.getfixturevalue("wheel")
    elif origin == "git":
        requirement = "git+" + request.getfixturevalue("source").as_uri()
    else:
        shutil.copytree(request.getfixturevalue("source"), tmp_path / "env" / "clone", True)
        requirement = f"--editable={tmp_path / 'env' / 'clone'}"
    programs = install(requirement, tmp_path / "env")

    modules = ", ".join(FOLDERS)
    where = f"import {modules}; print(*(m.__file__ for m in ({modules})), sep='\\n')"
    for file in run(programs / "python", "-c", where, cwd=tmp_path).splitlines():
        assert Path(file).is_relative_to(tmp_path / "env")

    run(programs / "attnc", "gen", "smollm2", "-o", "out", cwd=tmp_path)
    kernels = [path.read_text() for path in (tmp_path / "out" / "triton").rglob("*.py")]
    assert any("@triton.jit" in text and "attention smollm2" in text for text in kernels)

    small = ("--set", "heads=3", "--set", "kv_heads=1", "--case", "3:20/unpaged/gradients")
    said = run(programs / "attnc", "verify", "smollm2", "--target", "triton", *small, cwd=tmp_path)
    assert "ran on" in said
