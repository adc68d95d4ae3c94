"""The tiles of the backward pass. A block holds keys, and streams tokens past them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from attnc.codegen.backward import Backward, Use
from attnc.codegen.ir.derivatives import ONE
from attnc.codegen.mask.runs import RUN
from attnc.targets.cuda.hopper import schedule as hopper
from attnc.targets.cuda.tiles import LEAST_SHARED, PANEL, round_up, suits_tensor_cores

# Those below sm_120 whose blocks have only LEAST_SHARED. Others have at least what an A100's do.
LEAST_ARCHITECTURES, _ROOMY_SHARED = (86, 89), 166912
# Of a thread's 232 registers, those that its sums and its pairs may take.
_REGISTERS = 208
# For barriers, jobs and tiles to come, and for each stage's item and tile.
_BOOKKEEPING, _FOR_A_NOTICE = 768, 104


@dataclass(frozen=True)
class Tiling:
    """templates/cuda/backward/shapes.j2 says what these are."""

    held: int
    tokens: int
    key_panels: int
    value_panels: int
    key_width: int
    value_width: int
    early: bool
    stages: int = 1
    threads: int = 256
    box: int = 0  # the tokens that the copy engine moves at once; 0 if it is not used
    staged: bool = False

    @property
    def is_wide(self) -> bool:
        return self.held == 64

    @property
    def columns(self) -> int:
        return self.tokens // (1 + self.is_wide)

    @property
    def copier_registers(self) -> int:
        """On Hopper, of a thread of the warpgroup that does not multiply."""
        return 40 if self.early else 24

    @property
    def handed(self) -> int:
        """The floats of a job's sums."""
        return 128 * (self.key_width + self.value_width)

    @property
    def shared_bytes(self) -> int:
        row = 128 * (self.key_panels + self.value_panels)
        scores = 2 * self.held * self.tokens * (1 + self.is_wide) * (1 + (self.threads > 256))
        # Either has 32 floats from each thread that multiplies.
        staged = 4 * 32 * 256 * (self.staged + (not self.early))
        stage = self.tokens * (row + 12) + _FOR_A_NOTICE
        return self.held * row + self.stages * stage + scores + _BOOKKEEPING + staged

    @property
    def shared_products(self) -> list[int]:
        """The widths of those whose operands are both in shared memory."""
        sums = (self.key_width, self.value_width) if self.is_wide else ()
        return sorted({self.columns, PANEL, *sums})

    @property
    def register_products(self) -> list[int]:
        return [] if self.is_wide else sorted({self.key_width, self.value_width})


class Tilings(NamedTuple):
    hopper: Tiling
    roomy: Tiling
    least: Tiling  # it may not fit

    def on(self, architecture: str) -> Tiling:
        if architecture == hopper.ARCHITECTURE:
            return self.hopper
        number = int(architecture.removeprefix("sm_"))
        return self.least if number in LEAST_ARCHITECTURES or number >= 120 else self.roomy


def factors(backward: Backward) -> list[tuple[Use, str]]:
    """Each use that pairs add to, and the array that keeps its slopes. If none, it is `by_s`."""
    score, found = backward.score_along_queries, []
    for use in score.uses if score else ():
        assert score
        results = score.function.results
        found.append((use, "" if results[use.slope] is results["by_s"] else use.slope))
    return found + [(use, "by_scale") for use in backward.dot_scale.uses]


def is_sloped(backward: Backward) -> bool:
    score = backward.score_along_queries
    return score is not None and score.function.results["by_s"] is not ONE


def _options(backward: Backward) -> Iterator[Tiling]:
    """Those that the registers allow, best first. The last is always given."""
    variant = backward.forward.variant
    dims = variant.head_dim, variant.value_dim
    kept = len({name for _, name in factors(backward) if name})
    panels = [-(-dim // PANEL) for dim in dims]
    widths = [round_up(dim, 32) for dim in dims]
    # A piece of 64 tokens has 32 registers of weights, as many of products, and 16 of roundings.
    for tokens, early, pairs in (128, True, 144), (64, True, 80), (64, False, 48):
        fits = sum(widths) // 2 + pairs + 32 * kept <= _REGISTERS
        if fits and (tokens == 64 or max(dims) <= PANEL):
            yield Tiling(128, tokens, panels[0], panels[1], widths[0], widths[1], early)
    k, v = (round_up(count, 2) for count in panels)
    v = k if variant.latent else v
    yield Tiling(64, 64, k, v, k * PANEL // 2, v * PANEL // 2, early=True)


def tilings(backward: Backward) -> Tilings | None:
    """None if the variant needs the plain kernel."""
    variant = backward.forward.variant
    is_narrow = max(variant.head_dim, variant.value_dim) <= 4 * PANEL
    if variant.keys or not (is_narrow and suits_tensor_cores(variant)):
        return None

    def first(threads: int, most_bytes: int, *stages: int) -> Tiling:
        found = [replace(t, threads=threads, stages=n) for t in _options(backward) for n in stages]
        return next((t for t in found if t.shared_bytes <= most_bytes), found[-1])

    best = first(384, hopper.SHARED, 3, 2)
    # It gains 2% where both warpgroups have one whole panel each, and nothing elsewhere.
    runs, staged = backward.along_queries.runs, replace(best, stages=2, staged=True)
    is_in_order = not runs or runs.stride == 1
    if variant.head_dim == 2 * PANEL and is_in_order and staged.shared_bytes <= hopper.SHARED:
        best = staged
    return Tilings(
        replace(best, box=RUN if runs else best.tokens),
        first(256, _ROOMY_SHARED, 2, 1),
        first(256, LEAST_SHARED, 2, 1),
    )
