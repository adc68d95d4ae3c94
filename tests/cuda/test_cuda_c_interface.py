"""The C entry points, through the C++ example."""

import shutil
import subprocess
from pathlib import Path

import pytest

import attnc
from attnc import targets
from support.emulator import compile_with, write_for_cpu

ROOT = Path(__file__).parents[2]
EXAMPLE, GENERATED = ROOT / "examples" / "call_from_cpp.cpp", ROOT / "generated" / "cuda"

needs_gcc = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def assert_example_is_right(program):
    done = subprocess.run([program], capture_output=True, text=True, timeout=60)
    assert done.stdout == "4096 of 4096 outputs are 42.75\n", done.stderr


@needs_gcc
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_the_example_runs_emulated(architecture, tmp_path):
    sources = {path.name: path.read_text() for path in GENERATED.glob("gpt_oss_local.*")}
    compile_with(*write_for_cpu(sources, architecture, tmp_path), EXAMPLE, "-o", tmp_path / "run")
    assert_example_is_right(tmp_path / "run")


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
def test_the_example_runs_on_the_device(device, tmp_path):
    code = targets.get("cuda").architecture(device).removeprefix("sm_")
    options = ["-std=c++17", f"-gencode=arch=compute_{code},code=sm_{code}", f"-I{GENERATED}"]
    sources = [EXAMPLE, GENERATED / "gpt_oss_local.cu"]
    subprocess.run(["nvcc", *options, *sources, "-o", tmp_path / "run"], check=True)
    assert_example_is_right(tmp_path / "run")


def shared_prefix_sources():
    op = attnc.compile("attention shared { heads = 4; kv_heads = 1; head_dim = 64 }")
    return targets.get("cuda").sources(op.variant), Path(__file__).with_name("shared_prefix.cpp")


def assert_prefix_is_shared(program, pages):
    done = subprocess.run([program, str(pages)], capture_output=True, text=True, timeout=60)
    assert done.stdout == "1 segment, 0 wrong, 0 wrong\n", done.stderr


@needs_gcc
def test_a_prefix_is_shared_emulated(tmp_path):
    sources, main = shared_prefix_sources()
    options = *write_for_cpu(sources, "sm_90a", tmp_path), "-DPREFIXES=1"
    compile_with(*options, main, "-o", tmp_path / "run")
    assert_prefix_is_shared(tmp_path / "run", 32)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
def test_a_prefix_is_shared_on_the_device(device, tmp_path):
    if targets.get("cuda").architecture(device) != "sm_90a":
        pytest.skip("only the Hopper kernel shares prefixes")
    sources, main = shared_prefix_sources()
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    options = ["-std=c++17", "-gencode=arch=compute_90a,code=sm_90a", "-I.", "-DPREFIXES=1"]
    subprocess.run(["nvcc", *options, main, "shared.cu", "-o", "run"], check=True, cwd=tmp_path)
    assert_prefix_is_shared(tmp_path / "run", 2048)


@needs_gcc
@pytest.mark.exhaustive
def test_products_of_e4m3_find_their_cache_emulated(tmp_path):
    fields = "heads = 2; head_dim = 64; kv_dtype = fp8_e4m3; product_dtype = fp8_e4m3"
    sources = targets.get("cuda").sources(attnc.compile(f"attention narrow {{ {fields} }}").variant)
    main = Path(__file__).with_name("e4m3_products.cpp")
    compile_with(*write_for_cpu(sources, "sm_90a", tmp_path), main, "-o", tmp_path / "run")
    done = subprocess.run([tmp_path / "run"], capture_output=True, text=True, timeout=60)
    assert done.stdout == "0 wrong\n", done.stderr


@needs_gcc
def test_the_headers_are_c_and_go_together(tmp_path):
    (tmp_path / "cuda_runtime_api.h").write_text(
        "#pragma once\ntypedef int cudaError_t, *cudaStream_t;\n"
    )
    headers = sorted(GENERATED.glob("*.h"))
    assert len(headers) == 11
    (tmp_path / "all.c").write_text("".join(f'#include "{header}"\n' for header in headers))
    options = ["-x", "c", "-std=c99", "-Wall", "-Werror", "-pedantic", "-fsyntax-only"]
    compile_with(*options, f"-I{tmp_path}", tmp_path / "all.c")
