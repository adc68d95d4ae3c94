"""A model's mask function as statements, eagerly or while torch.compile traces the model."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from attnc.call.torch.recording import constant, static
from attnc.dsl.errors import InputError
from attnc.dsl.ir import INT_MAX
from attnc.mods.compiling import CompiledRecording
from attnc.mods.recording import BATCH, KEY, QUERY, ZERO, Recording
from attnc.mods.translation import PARAMETERS, Forms, Frame, Steps, translate

# Stands for every size up to it, so that a longer sequence is not translated or compiled again.
_ANY = 2**24
_run_untraced = torch.compiler.disable(Recording.run)
_Inputs = tuple[tuple[str, int, int], ...]
# Statements; each table's name, tensor and greatest value; each size's name, tensor and axis; and
# the table of packed sequences.
_Lines = tuple[tuple[str, ...], _Inputs, _Inputs, str]


class Predicate(NamedTuple):
    statements: tuple[str, ...]
    mask: str
    inputs: dict[str, Any]
    # If sequences are packed into rows, the input that numbers them.
    packing: str = ""


def traced(
    function: Callable[..., Any], counts: tuple[Any, ...], q: str, k: str, device: torch.device
) -> Predicate:
    """`counts` bounds the rows, the queries and the keys. `q` and `k` are their positions."""
    if function is causal_mask_function:
        return Predicate((), f"{k} <= {q}", {})
    is_compiling = torch.compiler.is_dynamo_compiling()
    recording = (CompiledRecording if is_compiling else Recording)(device)
    run: Any = CompiledRecording.run if is_compiling else _run_untraced
    # transformers builds one mask for all heads.
    run(recording, "mask", function, BATCH, ZERO, QUERY, KEY)
    steps, tensors = tuple(recording.steps), recording.tensors

    lines = None
    if counts[0] <= _ANY and counts[1] <= _ANY and counts[2] <= _ANY:
        lines = constant(_lines, steps, tuple([(x.dtype, x.ndim) for x in tensors]), None, q, k)
    if not lines:
        forms = tuple([(x.dtype, static(*x.shape)) for x in tensors])
        lines = constant(_lines, steps, forms, static(*counts), q, k)
    statements, tables, sizes, packing = lines
    inputs: dict[str, Any] = {name: tensors[at].shape[axis] for name, at, axis in sizes}
    for name, at, most in tables:
        inputs[name] = _as_input(tensors[at].to(device), most)
    return Predicate(statements[:-1], statements[-1][len("mask = ") :], inputs, packing)


def _as_input(x: Tensor, most: int) -> Tensor:
    if x.dtype is torch.bool or x.is_floating_point():
        return x if x.dtype is torch.bool else x.float()
    if most < INT_MAX or x.dtype is torch.int64:
        fits = (x.long().abs() <= most).all()
        torch._assert_async(fits, "a mask function reads an int too large for attnc's 32 bits")
    return x.int()


def _lines(steps: Steps, forms: Any, counts: Any, q: str, k: str) -> _Lines | tuple[()]:
    return _translated(steps, forms, counts, q, k) if counts else _for_any_size(steps, forms, q, k)


@lru_cache(maxsize=256)
def _for_any_size(steps: Steps, kinds: tuple[Any, ...], q: str, k: str) -> _Lines | tuple[()]:
    """Nothing, if the function slices or sums a tensor, or its ints may overflow."""
    if "'slice'" in repr(steps):
        return ()
    try:
        forms = tuple((dtype, (_ANY,) * ndim) for dtype, ndim in kinds)
        return _translated(steps, forms, (_ANY,) * 3, q, k)
    except InputError:
        return ()


def _translated(steps: Steps, forms: Forms, counts: tuple[int, ...], q: str, k: str) -> _Lines:
    found = translate(steps, forms, Frame((counts[0], 1, counts[1], counts[2]), q, k))
    tables = tuple((name, at, most or INT_MAX) for name, (at, most) in found.tensors.items())
    places = {name: map(int, name.removeprefix("t").split("_size")) for name in found.sizes}
    sizes = tuple((name, at, axis) for name, (at, axis) in places.items())
    return found.statements, tables, sizes, _packing(steps)


def _packing(steps: Steps) -> str:
    """transformers hands over its numbering of packed sequences only inside the function. It is
    the table whose one use is `x[batch, q] == x[batch, k]`.
    """
    numbered = dict(enumerate(steps, PARAMETERS))
    for at, (name, *args) in numbered.items():
        reads = [("getitem", at, ("list", BATCH, place)) for place in (QUERY, KEY)]
        found = [n for n, step in numbered.items() if at in step[1:]]
        if name == "captured" and [numbered[n] for n in found] == reads:
            uses = [step for step in steps if {*found} & {*step[1:]}]
            if uses == [("eq", *found)]:
                return f"t{args[0]}"
    return ""
