"""Bundles issued on v6e for one more block of keys: ours, beside tpu-inference's v3 kernel.

These are counts from the compiler's listings, not times. It needs no TPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from scalar_unit import Count, Program

import attnc
from attnc.dsl.ir import Variant
from attnc.targets.pallas import libtpu, packing, schedule, source

# Plain causal variants with heads that the v3 kernel takes, and their overrides.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama3": ("llama3", {"page": 64}),
    "llama3-page16": ("llama3", {"page": 16}),
    "llama3-fp8": ("llama3", {"page": 64, "kv_dtype": "fp8_e4m3"}),
    "llama3-70b-shard": ("llama3", {"page": 64, "heads": 8, "kv_heads": 1}),
    "qwen2": ("qwen2", {"page": 64}),
    "llama3-wide": ("llama3", {"page": 64, "heads": 8, "kv_heads": 4, "head_dim": 256}),
}
_TOKENS, _REQUESTS, _CONTEXT, _SLOTS = 512, 32, 8192, 1 << 17
# The count is the difference between contexts of this many blocks and of one more.
_BLOCKS = 4
_MOST_RATIO = 1.1


def _phases(variant: Variant) -> dict[str, schedule.Tiling]:
    tilings = schedule.for_device(variant)
    return {"decode": tilings[0], "prefill": tilings[-1]}


def _batches(variant: Variant) -> Iterator[dict[str, list[int]]]:
    """One request, whose new tokens fill one tile: for each phase, at two contexts."""
    for tiling in _phases(variant).values():
        decodes = int(tiling.tokens == 1)
        for blocks in _BLOCKS, _BLOCKS + 1:
            yield {
                "cu_q_lens": [0] + [tiling.tokens] * _REQUESTS,
                "kv_lens": [blocks * tiling.keys] + [0] * (_REQUESTS - 1),
                "distribution": [decodes, decodes, 1],
            }


def _job(variant: Variant, side: str) -> dict[str, Any]:
    kv_dtype = variant.kv_dtype.element
    new_rows = (_TOKENS, variant.kv_heads, variant.head_dim), kv_dtype
    decode, prefill = ((t.tokens, t.keys) * 2 for t in _phases(variant).values())
    return {
        "side": side,
        "arrays": {
            "q": ((_TOKENS, variant.heads, variant.head_dim), "bfloat16"),
            "k": new_rows,
            "v": new_rows,
            "cache": ((_SLOTS // variant.page, *variant.cache_shape), kv_dtype),
            "cu_q_lens": ((_REQUESTS + 1,), "int32"),
            "kv_lens": ((_REQUESTS,), "int32"),
            "table": ((_REQUESTS, _CONTEXT // variant.page), "int32"),
            "distribution": ((3,), "int32"),
        },
        "batches": list(_batches(variant)),
        "options": {
            "sm_scale": variant.head_dim**-0.5,
            "d_block_sizes": decode,
            "m_block_sizes": prefill,
            "out_dtype": "bfloat16",
            # Ours leaves that to `append`.
            "update_kv_cache": False,
            "vmem_limit_bytes": 100 << 20,
        },
    }


def _compile(variant: Variant, side: str) -> tuple[dict[str, str], list[Any]]:
    """Each kernel's listing, and for each batch each kernel's scalars."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernels.py").write_text(source.variant_source(variant), encoding="utf-8")
        (folder / "job.json").write_text(json.dumps(_job(variant, side)))
        flags = "to=" + name, "llo_text=true", "llo_pass_label_regex=final_bundles"
        command = libtpu.offline(
            [str(Path(__file__).with_name("compile_child.py")), name],
            {"LIBTPU_INIT_ARGS": " ".join(f"--xla_jf_dump_{flag}" for flag in flags)},
        )
        done = subprocess.run(**command, capture_output=True)
        if done.returncode:
            sys.exit(f"{side} did not compile:\n{done.stderr[-3000:]}")
        batches = json.loads((folder / "scalars.json").read_text())
        listings = {}
        for kernel in batches[0]:
            (listing,) = folder.glob(f"*-{kernel}.*[0-9]-final_bundles.txt")
            listings[kernel] = listing.read_text()
    return listings, batches


def measure(variant: Variant, side: str) -> dict[str, Count]:
    """What one more block of keys costs `side`, in each phase."""
    listings, batches = _compile(variant, side)
    programs = {kernel: Program(listing) for kernel, listing in listings.items()}
    counts = {}
    for n, (phase, tiling) in enumerate(_phases(variant).items()):
        shorter, longer = batches[2 * n : 2 * n + 2]
        grown = (p.run(longer[name]) - p.run(shorter[name]) for name, p in programs.items())
        (counts[phase],) = (count for count in grown if count.fetched_bytes)
        # A path that was followed wrongly would hardly fetch exactly one block.
        block = tiling.keys * packing.packing(variant).slot_bytes
        if (fetched := counts[phase].fetched_bytes) != block:
            sys.exit(f"{side} fetched {fetched} bytes for a {phase} block of {block}")
    return counts


def _print_profile(sides: Mapping[str, Count]) -> None:
    for side, count in sides.items():
        print(f"    {side}:", ", ".join(f"{n} {op}" for op, n in count.opcodes.most_common(16)))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python benchmarks/tpu_bundles", description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="the default is all")
    parser.add_argument("--profile", action="store_true", help="list the commonest instructions")
    options = parser.parse_args()
    if not Path(os.environ.get("ATTNC_TPU_INFERENCE", ""), "tpu_inference").is_dir():
        parser.error(
            "run `pip install --no-deps --target DIR tpu-inference==0.32.0`, "
            "and set ATTNC_TPU_INFERENCE=DIR"
        )
    try:
        libtpu.libtpu_folder()
    except attnc.TargetError as error:
        parser.error(str(error))

    print(f"{'case':18}{'phase':9}{'tokens x keys':>14}{'ours':>8}{'v3':>8}{'ratio':>7}")
    worst = 0.0
    for case in options.case or CASES:
        name, overrides = CASES[case]
        variant = attnc.load(name, target="pallas", layout="interleaved", **overrides).variant
        ours, theirs = measure(variant, "ours"), measure(variant, "theirs")
        for phase, tiling in _phases(variant).items():
            a, b = ours[phase].bundles, theirs[phase].bundles
            shape = f"{tiling.tokens} x {tiling.keys}"
            print(f"{case:18}{phase:9}{shape:>14}{a:8}{b:8}{a / b:7.2f}", flush=True)
            if options.profile:
                _print_profile({"ours": ours[phase], "v3": theirs[phase]})
            worst = max(worst, a / b)
    return int(worst > _MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
