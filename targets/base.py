"""What a target provides. Importing a target and generating its source need no torch."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from attnc.dsl.errors import TargetError
from attnc.dsl.ir import Variant

if TYPE_CHECKING:
    from torch import Tensor, device


class Kernels(Protocol):
    """The entry points of one variant's generated source. They trust their arguments' shapes.

    Keywords are the other arguments of `codegen/abi.py`'s table, the spec's inputs and `plan`.
    A scale or a scalar input is a Python number or a one-element tensor on the call's device.

    Kernels may also have `attention_like`, which takes `attention`'s six tensors, its `out` and a
    dict of some inputs. It gives a quicker `attention` for others of their shapes and strides,
    which takes the six, `out`, `plan` and a dict of the other keywords. An op keeps that.
    """

    def plan(self, cu_q_lens: Tensor, kv_lens: Tensor, /, *, tokens: int, **keywords: Any) -> Any:
        """`out` is an earlier plan of the same tokens, requests, `max_q_len` and `splits`.

        Only kernels that have a true `finds_prefixes` are given a `block_table`.
        """

    def attention(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor | None,
        cu_q_lens: Tensor,
        kv_lens: Tensor,
        block_table: Tensor | None,
        /,
        *,
        return_lse: bool = False,
        **keywords: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """A `plan` has the call's tokens and requests, and its `max_q_len` and `splits` hold. It
        may be of any other lengths, and calls on several streams may share it.
        """

    def append(
        self,
        k: Tensor,
        v: Tensor | None,
        k_cache: Tensor,
        v_cache: Tensor | None,
        slots: Tensor,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
    ) -> tuple[Tensor, Tensor | None]: ...


class DenseKernels(Protocol):
    """What a target's kernels have for a variant that is `dense`.

    They may also have `dense_like`, which is to `dense` what `attention_like` is to `attention`,
    and `dense_series`, for calls that have their inputs in common too (`attnc.call.dense.Series`).
    """

    def dense(
        self, q: Tensor, k: Tensor, v: Tensor | None, /, *, return_lse: bool = False, **inputs: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`q` has rows, but `k` may have none. Results lie as `views.dense_layouts` says."""


class BackwardKernels(Protocol):
    """What a target's `backward_kernels(variant, on)` gives, from its `backward_sources(variant)`.

    Tensors and keywords are those of the forward call and its results. `d_out` is shaped like
    `out`, with any strides but the last, and `d_lse` like `lse`, or None. The gradients are new
    tensors shaped like `q`, `k` and `v`, and then by name an f32 tensor for each input in `wanted`.
    """

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        results: tuple[Tensor, Tensor],
        d_results: tuple[Tensor, Tensor | None],
        wanted: tuple[str, ...],
        deterministic: bool,
        /,
        **keywords: Any,
    ) -> tuple[Tensor, Tensor, Tensor | None, dict[str, Tensor]]:
        """Unless the variant is dense, `keywords` has `cu_q_lens`, `kv_lens` and `kv_starts`."""


class IndexKernels(Protocol):
    """What an indexer's source has in place of `plan` and `attention`. Its `append` is that of
    any latent variant.
    """

    def index(
        self,
        q: Tensor,
        k_cache: Tensor,
        cu_q_lens: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        /,
        **keywords: Any,
    ) -> Tensor:
        """i32[tokens, top], in `out` if given: each row's picks in rising order, then -1s."""


class SharedKernels(Protocol):
    """The entry points that belong to no variant."""

    def merge_states(
        self,
        out_a: Tensor,
        lse_a: Tensor,
        out_b: Tensor,
        lse_b: Tensor,
        out: Tensor | None = None,
        lse_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    def to_slots(
        self, picks: Tensor, request_of_row: Tensor, block_table: Tensor, page: int
    ) -> Tensor: ...


class Reach(StrEnum):
    """How far a target's code gets on this machine."""

    DEVICE = "ran on a device"
    CPU = "ran on the CPU"
    BUILT = "only built"


@dataclass(frozen=True)
class TileShape:
    """A tile's extent and place, for `explain`, and for tests that want lengths on both sides."""

    rows: int  # query tokens times the heads of one KV head
    keys: int
    # A walk starts at its first key, rounded down to a multiple of this; if 0, of `keys`.
    align: int = 0
    # In a request of at least this many tokens, a tile's rows are one head's; if 0, never.
    one_head_from: int = 0
    by_blocks: bool = False  # whether `Program.block_test` takes the place of the tile test


@dataclass(frozen=True)
class Binary:
    """One kernel, compiled for a device that need not be present."""

    kernel: str
    shared_bytes: int
    assembly: str


class Target(Protocol):
    name: str
    # What `build` accepts, such as "sm_90".
    architectures: tuple[str, ...]

    def sources(self, variant: Variant) -> Mapping[str, str]:
        """File name to text: what `attnc gen` writes, and what `kernels` runs."""

    def shared_sources(self) -> Mapping[str, str]: ...

    def plan_inputs(self, variant: Variant) -> tuple[str, ...]:
        """The inputs that `Kernels.plan` reads; it ignores the others."""
        from attnc.codegen.program import lower

        return tuple(input.name for input in lower(variant).plan_inputs)

    def tile_shapes(self, variant: Variant, on: device) -> tuple[TileShape, ...]: ...

    def schedules(self, variant: Variant) -> Mapping[str, tuple[TileShape, ...]]:
        """The tiles on each class of device, shortest first. It needs no toolchain."""

    def kernels(self, variant: Variant, on: device) -> Kernels:
        """Raises TargetError where the target cannot run on that device.

        For an indexer the result is an `IndexKernels`, and for a dense variant a `DenseKernels`.
        """

    def shared_kernels(self, on: device) -> SharedKernels: ...

    def build(self, variant: Variant | None, architecture: str) -> tuple[Binary, ...]:
        """Compile a variant's kernels, or with None the shared ones, with no device."""

    def toolchain(self) -> str:
        """The compiler and its version. Raises TargetError if it is not installed."""


@runtime_checkable
class Tunable(Target, Protocol):
    """A target whose schedules `attnc tune` can search. Tuning files store its knobs by name, so a
    name keeps its meaning from one release to the next.
    """

    def architecture(self, on: device) -> str:
        """The class of a device, as `choices` and `build` name it."""

    def choices(self, variant: Variant, architecture: str) -> Mapping[str, tuple[int, ...]]:
        """Every knob's values, the untuned default first. Not all combinations need fit.

        Empty if nothing can be tuned.
        """

    def tuned(self, settings: Mapping[str, int]) -> Target:
        """A new target of the same name. Knobs that `settings` leaves out keep their defaults.

        Its `sources`, `kernels` and `build` raise TargetError if the settings do not fit the
        variant, or name an unknown knob.
        """


def require_known(target: str, architecture: str, known: Collection[str]) -> None:
    if architecture not in known:
        remedy = f"use one of: {', '.join(known)}"
        raise TargetError(f"the {target} target cannot build for `{architecture}`; {remedy}")


def required(user: str, module: str, extra: str, package: str = "") -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        remedy = f"install attnc with its `{extra}` extra, or run `pip install {package or module}`"
        raise TargetError(f"{user} needs {package or module} ({error}); {remedy}") from error
