"""Generated SYCL as a product: tidy, within a device's memory, and usable without attnc."""

import subprocess
from pathlib import Path

import pytest

from attnc import dsl, targets
from attnc.specs import bundled
from attnc.targets.sycl import builds, schedule

GENERATED = Path(__file__).parents[2] / "generated" / "sycl"
WARNINGS = "-Wall", "-Wextra", "-Werror"


def test_no_line_is_long():
    target = targets.get("sycl")
    files = dict(target.shared_sources())
    for name, path in bundled().items():
        files |= target.sources(dsl.parse_file(path).variant(name))
    lines = [(name, line) for name, text in files.items() for line in text.splitlines()]
    assert [(name, line) for name, line in lines if len(line) > 100] == []


@pytest.mark.parametrize("heads", [1, 5, 16, 150])
@pytest.mark.parametrize("sizes", [(8, 8), (8, 576), (576, 8), (100, 67), (256, 256), (576, 576)])
def test_every_shape_has_tiles_that_fit(heads, sizes):
    fields = f"heads = {heads}; kv_heads = 1; head_dim = {sizes[0]}; value_dim = {sizes[1]}"
    variant = dsl.parse(f"attention a {{ {fields} }}").variant()
    for body in schedule.Body:
        for tiling in schedule.tilings(variant, body):
            assert schedule.local_bytes(variant, body, tiling) <= schedule.LOCAL_BYTES[body]
            assert tiling.rows % tiling.band == 0 and tiling.resident >= 1
            assert tiling.sub_groups * schedule.LANES <= 1024
            assert body is not schedule.Body.XMX or tiling.band % 8 == 0


def test_the_headers_are_c_and_go_together(icpx, tmp_path):
    includes = [f'#include "{header}"\n' for header in sorted(GENERATED.glob("*.h"))]
    assert len(includes) == 6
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
