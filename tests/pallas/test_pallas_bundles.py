"""The count of issued bundles, in benchmarks/tpu_bundles."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = Path(__file__).parents[2] / "benchmarks" / "tpu_bundles"

# Loops as often as its operand's second word says, and fetches 64 granules on the odd trips.
LISTING = """
   0 : { %s1_s0 = inlined_call_operand.vmem [index: 0] ;; %s2_s1 = smov [#allocation1] }
 0x1 : { %s3_s0 = sshll.u32 %s1_s0, 4 ;; %s4_s0 = int_to_ptr.vmem [resolvable:$true] %s3_s0 }
 0x2 : { %5 = dma.vmem_to_smem /*vmem=*/%s4_s0, /*size_in_granules=*/16, %s2_s1, [#allocation2] }
 0x3 : { %s6_s2 = sld [smem:[#allocation1 + $0x1]] }
 0x4 LB: > { %s7_s2 = ssub.s32 %s6_s2, 1 ;; %s8_s3 = sand.u32 1, %s6_s2 } /* Start region 7 */
 0x5 : > { %p9_p0 = scmp.le.s32.totalorder %s7_s2, 0 ;; %p10_p1 = scmp.eq.s32.totalorder %s8_s3, 1 }
 0x6 : > { %11 = sbr.rel (!%p9_p0) target = $region7 }
 0x7 : > { %12 = dma.hbm_to_vmem [thread:$0] (%p10_p1), %s20_s9, 64, %s21_s10, [#allocation2] }
 0x8 : > { %v13_v0 = vld [vmem:[#allocation3]] }
 0x9 : {}
 0xa : {}
 0xb PF: {}
"""


@pytest.fixture
def program():
    return runpy.run_path(str(COMMAND / "scalar_unit.py"))["Program"]


@pytest.mark.parametrize("trips", [1, 2, 5])
def test_a_loop_counts_its_body_and_its_delay_slots_at_each_trip(program, trips):
    count = program(LISTING).run([[99, trips]])
    assert count.bundles == 4 + 7 * trips + 1
    assert count.opcodes["vld"] == trips
    assert count.fetched_bytes == (trips + 1) // 2 * 64 * 32


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("$0x1", "$0x2", "a branch depends on data"), ("sand.u32", "sclz", "no meaning is known")],
)
def test_what_cannot_be_followed_is_an_error(program, old, new, message):
    with pytest.raises(ValueError, match=message):
        program(LISTING.replace(old, new)).run([[99, 3]])


@pytest.mark.compiles
@pytest.mark.exhaustive
def test_we_issue_at_most_a_tenth_more_than_the_v3_kernel():
    if not all(
        Path(os.environ.get(name, "-")).is_dir() for name in ("ATTNC_LIBTPU", "ATTNC_TPU_INFERENCE")
    ):
        pytest.skip("needs libtpu and tpu-inference's wheel, as `make test-all` has them")
    done = subprocess.run(
        [sys.executable, COMMAND, "--case", "llama3"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[1] for line in done.stdout.splitlines()] == ["phase", "decode", "prefill"]
