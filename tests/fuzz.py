"""Compares the targets with the reference on random specs and calls. See docs/architecture.md."""

import argparse
import faulthandler
import itertools
import sys
import time
from collections import Counter

from support.machine import cuda_paths, has_gpu, resolved  # first: it sets up XLA

# isort: split
import torch

from attnc import targets
from attnc.call import dispatch
from attnc.dsl.errors import AttncError
from attnc.verify.case import OPERATIONS, parse_case
from support.fuzzer.trials import Trial
from support.sycl_bodies import with_body


def all_targets():
    """On a GPU or emulated, cuda has two kernels. On the CPU, sycl can run a GPU's two bodies."""
    names = [
        *(name for name in targets.names() if name not in ("cuda", "reference")),
        *cuda_paths(),
    ]
    bodies = {f"sycl_{body}": with_body(body) for body in ("portable", "xmx")}
    return {name: resolved(name) for name in names} | bodies


def options(words, known):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--target", action="append", choices=known, help="may be repeated; default: all of them"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the first spec")
    parser.add_argument("--specs", type=int, default=100, help="which the targets take in turn")
    parser.add_argument("--cases", type=int, default=6, help="calls of each spec, beside `append`")
    parser.add_argument("--case", help="only this one, as a failure prints it")
    parser.add_argument(
        "--gradients", action="store_true", help="only backward passes, and so no indexers"
    )
    parser.add_argument("--minutes", type=float, help="start no spec after this time")
    parser.add_argument("--shrink", action="store_true", help="make each failing call small")
    given = parser.parse_args(words)
    if given.seed < 0 or given.specs < 1 or given.cases < 0:
        parser.error("--seed and --cases count from 0, and --specs from 1")
    able = [n for n in known if not given.gradients or dispatch.has_backward(known[n])]
    given.target = given.target or able
    if unable := sorted(set(given.target) - set(able)):
        parser.error(f"{unable[0]} has no backward pass")
    try:
        given.case = given.case and parse_case(given.case)
    except AttncError as error:
        parser.error(str(error))
    if given.case in set(OPERATIONS) - {"append"}:
        parser.error(f"`attnc verify --case {given.case}` tests that")
    for name in given.target:
        try:
            known[name].toolchain()
        except AttncError as error:
            parser.error(f"{error}; or name the other targets with --target")
    return given


def main(words):
    known = all_targets()
    given, started = options(words, known), time.monotonic()
    ran, failed = Counter(), Counter()
    seeds = itertools.count(given.seed)
    for name in itertools.islice(itertools.cycle(given.target), given.specs):
        if given.minutes is not None and time.monotonic() - started > 60 * given.minutes:
            break
        on_gpu = has_gpu() and dispatch.takes_gpu_tensors(known[name])
        device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
        where = name, torch.cuda.get_device_name(device) if on_gpu else "the CPU"
        trials = (Trial(name, known[name], device, seed) for seed in seeds)
        trial = next(t for t in trials if not (given.gradients and t.op.variant.is_indexer))
        seed, drawn = trial.seed, trial.backward_cases if given.gradients else trial.cases
        # Before the run, so that a crash leaves the options that repeat it.
        print(f"--target {name} --seed {seed} --specs 1 ", end="", flush=True)
        for case in [given.case] if given.case else drawn(given.cases):
            fault = trial.fault(case, given.shrink)
            ran[where] += 1
            print("F" if fault else ".", end="", flush=True)
            if fault:
                failed[where] += 1
                print(f"\n{fault}", end="")
                break
        print(flush=True)
        if trial.device_may_be_lost:
            print(f"the device may be lost; go on with --seed {seed + 1}")
            break
        if "jax" in sys.modules:
            sys.modules["jax"].clear_caches()  # or each interpreted kernel stays in memory
    for (name, place), count in ran.items():
        print(f"{name} on {place}: {count} cases, {failed[name, place]} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    faulthandler.enable()
    sys.exit(main(sys.argv[1:]))
