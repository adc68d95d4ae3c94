"""NVRTC accepts the source of any spec.

The emulator has every instruction, and so would not miss one that a source leaves out.
"""

import pytest

from attnc import dsl
from attnc.targets.cuda import TARGET, compiler, prefixes
from attnc.verify.device_runs import sources_of
from support.fuzzer.specs import draw_spec
from support.toolchains import require

pytestmark = [pytest.mark.compiles, pytest.mark.filterwarnings("ignore::attnc.SpecWarning")]

QUICK, ALL = 12, 100


def all_sources(variant):
    own, *others = sources_of(TARGET, variant)
    # `sources_of` leaves out a backward pass that is refused.
    assert len(others) == (0 if variant.is_indexer else 2 + variant.has_plain_cache)
    shares = any("#if PREFIXES" in text for text in own.values())
    return [own, *others, *([prefixes.switched_on(own)] if shares else [])]


@pytest.mark.slow(but={"seed": range(QUICK)})
@pytest.mark.parametrize("seed", range(ALL))
def test_a_drawn_spec_has_no_error_or_warning(seed):
    require(compiler.version)
    text = draw_spec(seed)
    for source in map(compiler.keep, all_sources(dsl.parse(text).variant())):
        for architecture in "compute_80", "compute_90a":
            options = ["-std=c++17", "--fdevice-syntax-only", "--minimal"]
            options += ["--diag-suppress=177"]  # of a constant that this spec has no use for
            options += [f"--gpu-architecture={architecture}", f"--include-path={source.parent}"]
            built, log = compiler._compile(source, options)
            assert built is not None and not log.strip(), f"{text}\n{architecture}: {log}"
