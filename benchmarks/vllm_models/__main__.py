"""Times whole models in vLLM, with attnc beside the default backend. See ../README.md."""

import argparse
import json
import statistics
import sys

import compare
from shapes import SHAPES

# In nats. On narrow models, rounding gives up to 0.05, and losing an eighth of the keys over 0.3.
MOST_DIFFERENCE = 0.1


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=__doc__)
    add = made.add_argument
    add("--model", nargs="+", choices=SHAPES, default=list(SHAPES))
    add("--prompt", nargs="+", type=int, default=[8192, 16384, 32768], help="lengths in tokens")
    add("--tokens", type=int, default=65536, help="of all the prompts of a run")
    add("--new", type=int, default=128, help="tokens in each reply, 2 or more")
    add("--shared", type=float, default=0, help="the part of a prompt that all have in common")
    add("--runs", type=int, default=3)
    add("--cache", type=float, default=2, help="GiB for each engine")
    add("--config", type=json.loads, default={}, help="changes to the model's config, as JSON")
    add("--options", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    return made


def main() -> int:
    asked, ratios, is_wrong = parser().parse_args(), [], False
    for model in asked.model:
        with compare.engines(model, asked) as pools:
            read, written = compare.differences(pools, asked)
            is_wrong |= not (read < MOST_DIFFERENCE and written < MOST_DIFFERENCE)
            print(f"{model} log-probabilities differ: prompts {read:.4f}, replies {written:.4f}")
            for prompt in asked.prompt:
                theirs, ours = compare.speeds(pools, asked, prompt)
                ratios.append(ours.tokens_a_second / theirs.tokens_a_second)
                for name, (rate, first, between) in ("default", theirs), ("attnc", ours):
                    times = f"first token {first * 1e3:.1f} ms, then {between * 1e3:.3f} ms"
                    print(f"{model} {prompt:>6} {name:<7} {rate:>9,.0f} tokens/s, {times}")
                print(f"{model} {prompt:>6} speed-up {ratios[-1]:.3f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}")
    return int(is_wrong)


if __name__ == "__main__":
    sys.exit(main())
