"""The limits on a spec's size: what a refusal costs past them, and what a spec costs below them."""

import cProfile
import json
import subprocess
import sys

import pytest

from attnc import targets
from attnc.dsl import limits, parse
from attnc.dsl.ir import operands
from attnc.dsl.reference import visible
from attnc.explain.advice import advice
from attnc.explain.formulas import formulas


def spec(body, top=""):
    return f"{top}\nattention a {{ heads = 1; head_dim = 8\n{body}\n}}"


def lines(template, count):
    return "\n".join(template.format(this=i + 1, last=i) for i in range(count))


TOO_DEEP = "nests more than 150 levels"
DOUBLING = "def f0(x) = x\n" + lines("def f{this}(x) = f{last}(f{last}(x))", 40)
TOO_MUCH = {
    "parentheses": (spec(f"mask = {'(' * 5000}true{')' * 5000}"), TOO_DEEP),
    "nots": (spec(f"mask = {'not ' * 5000}causal"), TOO_DEEP),
    "powers": (spec(f"score = {'s ** ' * 5000}s"), TOO_DEEP),
    "conditionals": (spec(f"score = {'s if causal else ' * 2000}s"), TOO_DEEP),
    "sum": (spec(f"score = {'s + ' * 5000}s"), TOO_DEEP),
    "lets": (spec("let x0 = k\n" + lines("let x{this} = x{last} + 1", 500)), TOO_DEEP),
    "forward-lets": (spec(lines("let x{last} = x{this}", 2000)), TOO_DEEP),
    "indices": (spec("input x: i32[1]\n" + lines("let x{last} = x[x{this}]", 500)), TOO_DEEP),
    "dims": (spec(lines("input x{last}: i32[x{this}]", 500)), TOO_DEEP),
    "defs": (
        spec("mask = f2000", "def f0 = true\n" + lines("def f{this} = f{last}", 2000)),
        TOO_DEEP,
    ),
    "doubling-defs": (spec("score = f40(s)", DOUBLING), "more than 100,000 terms"),
    "many-such-blocks": (
        spec("score = f40(s)", DOUBLING) + lines("attention b{this} extends a {{}}", 200),
        "more than 100,000 terms",
    ),
    "terms-after-most-tokens": (
        spec("score = f40(s)", f"{DOUBLING}\ndef long = {'causal or ' * 12000}true"),
        "more than 100,000 terms",
    ),
    "constant": (spec("page = 9 ** 9 ** 9"), "constant exponent from 0 to 64"),
    "dimensions": (spec(f"input x: bool[{'2, ' * 100}]"), "more than 8 dimensions"),
    "elements": (spec("input x: bool[1 << 30, 1 << 30]"), "more than 1,099,511,627,776 elements"),
    "ancestors": (
        "attention b0 {}\n" + lines("attention b{this} extends b{last} {{}}", 100),
        "more than 64 ancestors",
    ),
    "tokens": (spec(f"mask = {'causal or ' * 30000}true"), "more than 25,000 tokens"),
    "size": ("#" * (limits.FILE_SIZE + 1), "larger than 1,000,000 bytes"),
    "number": (spec(f"page = {'9' * 5000}"), "number is longer than 100 characters"),
    "name": (spec(f"let {'x' * 5000} = 1"), "name is longer than 100 characters"),
}


# Each `use` names the next file of the list.
TOO_MUCH_IN_FILES = {
    "files": ([""] * (limits.FILES + 1), "uses more than 64 files"),
    "tokens-of-many-files": (
        [f"def f{i} = {'causal or ' * 10000}true" for i in range(limits.FILES + 1)],
        "more than 25,000 tokens",
    ),
}
# A process of its own, so that its memory is that of the command. Its time is the processor's.
MEASURE = """
import json, re, sys, time
from pathlib import Path
from typer.testing import CliRunner
from attnc.cli import app

start_up, refusals = time.process_time(), {}
for folder in Path(sys.argv[1]).iterdir():
    for attempt in range(3):  # a busy core's other thread slows even the processor's time
        before = time.process_time()
        result = CliRunner().invoke(app, ["check", str(folder / "0.attn")], catch_exceptions=False)
        if (seconds := start_up + time.process_time() - before) < 2:
            break
    peak = re.search(r"VmHWM:\\s*(\\d+) kB", Path("/proc/self/status").read_text())
    refusals[folder.name] = result.exit_code, result.stderr, seconds, int(peak[1]) * 1024
print(json.dumps(refusals))
"""
ALL = {kind: ([text], said) for kind, (text, said) in TOO_MUCH.items()} | TOO_MUCH_IN_FILES


@pytest.mark.timing
@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
def test_past_a_limit_the_command_refuses_in_2_seconds_and_500_megabytes(tmp_path):
    for kind, (texts, _) in ALL.items():
        (tmp_path / kind).mkdir()
        for i, text in enumerate(texts):
            use = f'\nuse "{i + 1}.attn"' if i + 1 < len(texts) else ""
            (tmp_path / kind / f"{i}.attn").write_text(text + use)
    printed = subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path])
    refusals = json.loads(printed)
    assert refusals.keys() == ALL.keys()
    for kind, (status, said, seconds, peak) in refusals.items():
        assert status == 1 and ALL[kind][1] in said and len(said) < 1000, kind
        assert seconds < 2 and peak < 500e6, kind


LONG_MASKS = {
    "clauses": (" and ", "(k < q - {0} or k > start[t + {0}])"),
    "holes": (" and ", "q - k != 7 * {0}"),
    "scans": (" or ", "start[k // 64 + {0}] == q"),
}


@pytest.mark.lengthy
@pytest.mark.slow(but={"kind": ["scans"]})
@pytest.mark.parametrize("kind", ["clauses", "holes", "scans"])
def test_a_mask_ten_times_longer_costs_about_ten_times_more(kind):
    """From the text to all that `check`, `explain` and `gen` make of it, counted in calls."""

    def cost(terms):
        joiner, term = LONG_MASKS[kind]
        text = spec("input start: i32[_]; mask = " + joiner.join(map(term.format, range(terms))))
        with cProfile.Profile() as profile:
            variant, doubts = parse(text).checked()
            said = [*doubts, *advice(variant), formulas(variant)]
            said += (targets.get(name).sources(variant) for name in targets.names())
        return sum(entry.callcount for entry in profile.getstats()), len(str(said))

    cost(1)  # which reads the grammar and the templates
    (calls, size), (more_calls, larger_size) = cost(8), cost(80)
    assert more_calls < 14 * calls and larger_size < 14 * size


def depth(expr):
    return 1 + max(map(depth, operands(expr)), default=0)


@pytest.mark.parametrize("joiner", [" or ", " | ", " and ", " & "])
def test_a_long_chain_is_flat(joiner):
    mask = parse(spec("mask = " + joiner.join(f"(k == {i})" for i in range(1000)))).variant().mask
    assert (len(mask.args), depth(mask)) == (1000, 3)


def test_a_long_maximum_is_balanced():
    terms = ", ".join(f"s + {i}" for i in range(1024))
    assert depth(parse(spec(f"score = max({terms})")).variant().score) == 12


@pytest.mark.parametrize(
    "mask",
    [
        f"{'abs(' * 148}k{')' * 148} == 3",
        f"{'x[' * 148}k{']' * 148} == 3",
        f"k{' + 0' * 148} == 3",
    ],
    ids=["calls", "reads", "sum"],
)
def test_the_deepest_expression_compiles_prints_and_runs(mask):
    variant = parse(parse(spec(f"input x: i32[4]; mask = {mask}")).variant().listing).variant()
    assert depth(variant.mask) == limits.DEPTH
    place = {"r": 0, "t": 0, "q": 0, "h": 0, "q_len": 1, "kv_len": 4, "inputs": {"x": [0, 1, 2, 3]}}
    assert [bool(visible(variant, k=k, **place)) for k in (2, 3)] == [False, True]


@pytest.mark.lengthy
def test_the_command_starts_without_the_code_generator():
    script = "import sys, attnc.cli; print(*sys.modules)"
    assert b"attnc.codegen" not in subprocess.check_output([sys.executable, "-c", script])
