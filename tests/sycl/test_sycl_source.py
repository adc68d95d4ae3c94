"""Generated SYCL as a product: tidy, within a device's memory, and usable without attnc."""

import subprocess
from itertools import product
from pathlib import Path

import pytest

from attnc import dsl, targets
from attnc.specs import bundled_blocks
from attnc.targets.sycl import builds, schedule

GENERATED = Path(__file__).parents[2] / "generated" / "sycl"
WARNINGS = "-Wall", "-Wextra", "-Werror"

# What the bundled blocks leave out.
FEATURES = dsl.parse("""
attention records {
  heads = 16; kv_heads = 1; head_dim = 576; value_dim = 512; latent = true; kv_dtype = fp8_ds_mla
  batch_invariant = true
}
attention blocks {
  heads = 8; kv_heads = 2; head_dim = 64; key_block = 32; batch_invariant = true
  input picks: i32[tokens, kv_heads, 5]; keys = picks
}
attention image {
  heads = 4; head_dim = 64; mask = abs(q // 64 - k // 64) < 4 and abs(q % 64 - k % 64) < 4
}
attention dilated { heads = 4; head_dim = 64; mask = window(999) and (q - k) % 3 == 0 }
attention tables {
  heads = 4; head_dim = 64; input doc: i32[requests, _]; input time: f32[_]
  mask = doc[r, q] == doc[r, k] and time[k] <= time[q]
}
indexer scaled {
  heads = 80; head_dim = 128; top = 9; kv_dtype = fp8_ds_index
  input seen: bool[tokens, _]; mask = causal and seen[t, k // 16]
}
indexer plain { heads = 1; head_dim = 8; top = 1; dtype = f32; mask = true; score = 1.0 * k }
""")
FEATURE_NAMES = "records", "blocks", "image", "dilated", "tables", "scaled", "plain"


def test_no_line_is_long():
    target = targets.get("sycl")
    files = dict(target.shared_sources())
    for name, path in bundled_blocks().items():
        files |= target.sources(dsl.parse_file(path).variant(name))
    for name in FEATURE_NAMES:
        files |= target.sources(FEATURES.variant(name))
    lines = [(name, line) for name, text in files.items() for line in text.splitlines()]
    assert [(name, line) for name, line in lines if len(line) > 100] == []


@pytest.mark.parametrize("heads", [1, 5, 16, 150])
@pytest.mark.parametrize("sizes", [(8, 8), (8, 576), (576, 8), (100, 67), (256, 256), (576, 576)])
def test_every_shape_has_tiles_that_fit(heads, sizes):
    fields = f"heads = {heads}; kv_heads = 1; head_dim = {sizes[0]}; value_dim = {sizes[1]}"
    indexer = f"indexer b {{ heads = {heads}; head_dim = {sizes[0]}; top = 1 }}"
    program = dsl.parse(f"attention a {{ {fields} }}\n{indexer}")
    for variant, body in product(map(program.variant, "ab"), schedule.Body):
        for tiling in schedule.tilings(variant, body):
            assert schedule.local_bytes(variant, body, tiling) <= schedule.LOCAL_BYTES[body]
            assert tiling.rows % tiling.band == 0 and tiling.resident >= 1
            assert tiling.sub_groups * schedule.LANES <= 1024
            assert body is not schedule.Body.XMX or tiling.band % 8 == 0


def written(name, folder):
    for file, text in targets.get("sycl").sources(FEATURES.variant(name)).items():
        (folder / file).write_text(text)
    return folder / f"{name}.cpp"


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FEATURE_NAMES)
def test_a_source_has_no_warnings(icpx, tmp_path, name):
    source = str(written(name, tmp_path))
    assert not icpx.run(tmp_path, source, *builds.FLAGS, *WARNINGS, "-fsyntax-only")


def test_the_headers_are_c_and_go_together(icpx, tmp_path):
    headers = sorted(GENERATED.glob("*.h"))
    assert len(headers) >= 6
    headers += [written(name, tmp_path).with_suffix(".h") for name in ("tables", "scaled", "plain")]
    includes = [f'#include "{header}"\n' for header in headers]
    (tmp_path / "all.c").write_text("".join(includes))
    icpx.run(tmp_path, "-x", "c", "-std=c99", "-pedantic", *WARNINGS, "-fsyntax-only", "all.c")


def test_a_cpp_program_calls_them_on_its_own_queue(icpx, tmp_path):
    """With the command that each file opens with, and the schedule that a GPU would get."""
    libraries = []
    for name in "gpt_oss_local", "shared_ops":
        source = GENERATED / f"{name}.cpp"
        assert f"icpx {' '.join(builds.FLAGS)} -fPIC -shared {source.name}" in source.read_text()
        libraries.append(str(tmp_path / f"{name}.so"))
        options = *builds.FLAGS, "-fPIC", "-shared", *WARNINGS, "-o", libraries[-1]
        icpx.run(tmp_path, str(source), *options)
    program = str(Path(__file__).with_name("stand_alone.cpp"))
    search = f"-Wl,-rpath,{icpx.prefix / 'lib'},--disable-new-dtags"
    includes = "-I", str(GENERATED), "-isystem", str(icpx.prefix / "include")
    icpx.run(tmp_path, program, "-O0", *includes, *libraries, "-lsycl", search, "-o", "engine")

    done = subprocess.run([tmp_path / "engine"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    # Keys 22 to 149 average 85.5, and the sink weighs as much as those 128 keys.
    assert done.stdout.splitlines() == [
        "42.75 192.0 64.0",
        "make the queue with sycl::property::queue::in_order",
        "the queue is NULL",
    ]
