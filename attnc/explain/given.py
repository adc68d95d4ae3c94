"""The inputs that a mask is explained on: the user's own from a file, or random ones."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.codegen.ir import evaluate
from attnc.codegen.work.requests import candidates
from attnc.dsl.errors import InputError, SpecError, TargetError, did_you_mean, quoted
from attnc.dsl.ir import INT_MAX, INT_MIN, Builtin, Input, Read, Type, Variant, walk
from attnc.dsl.overruns import position_of
from attnc.verify.case import Case, Request
from attnc.verify.inputs import make_inputs

Inputs = Mapping[str, NDArray[Any]]

_MOST_ELEMENTS = 1 << 27
# As NumPy names kinds.
_KINDS = {Type.BOOL: "b", Type.I32: "iu", Type.F32: "f"}


def _npz(path: Path) -> Any:
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def _safetensors(path: Path) -> Any:
    from safetensors.torch import load_file

    return load_file(path)


def _pt(path: Path) -> Any:
    import torch

    return torch.load(path, map_location="cpu", weights_only=True)


# Each with what it reads. None runs code from the file.
_FORMATS: dict[str, tuple[Callable[[Path], Any], str]] = {
    ".npz": (_npz, "np.savez(path, name=array)"),
    ".safetensors": (_safetensors, 'safetensors.torch.save_file({"name": tensor}, path)'),
    **dict.fromkeys((".pt", ".pth"), (_pt, 'torch.save({"name": tensor}, path)')),
}


def read_file(path: Path) -> Mapping[str, Any]:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"{path}: expected a name that ends in {', '.join(_FORMATS)}")
    load, saving = _FORMATS[path.suffix.lower()]
    path.open("rb").close()
    expected = f"{path}: expected only tensors by name, as {saving} writes them"
    try:
        found = load(path)
    except ImportError as error:
        raise TargetError(f"{path} needs `{error.name}`; install it, or use a .npz file") from None
    except Exception as error:  # these libraries raise a dozen kinds for a damaged file
        raise InputError(f"{expected}; it is damaged, or holds other objects") from error
    if not isinstance(found, Mapping):
        raise InputError(f"{expected}, got a {type(found).__name__}")
    return found


def of_mask(variant: Variant) -> tuple[Input, ...]:
    read = {node.input for node in walk(variant.mask) if isinstance(node, Read)}
    return tuple(input for input in variant.inputs if input in read)


def checked(variant: Variant, found: Mapping[str, Any], path: Path) -> Inputs:
    """Those that the mask reads. Wider ints and floats are narrowed, as files often hold them."""
    inputs: dict[str, NDArray[Any]] = {}
    sizes: dict[int | str, int] = {}
    # A file's keys lie end to end from slot 0.
    found = {**found, **variant.slot_values(np.zeros((1, 1), np.int32), True)}
    for input in of_mask(variant):
        expected = f"{path}: expected `{input.name}`: {input.declaration}"
        if input.name not in found:
            names = list(map(str, found))
            remedy = did_you_mean(input.name, names, f"it has {quoted(names[:12]) or 'nothing'}")
            raise InputError(f"{expected}, which the mask of {variant.name} reads; {remedy}")
        value = _as_array(found[input.name])
        is_scalar = not input.dims and value.size == 1
        # As a call does, this takes a scalar in any shape, and an int for a float.
        value = value.reshape(()) if is_scalar else value
        also = "iu" if is_scalar and input.type is Type.F32 else ""
        if value.dtype.kind not in _KINDS[input.type] + also:
            raise InputError(f"{expected}, got elements of type {value.dtype}")
        if value.ndim != len(input.dims):
            raise InputError(f"{expected}, got the shape {list(value.shape)}")
        for dim, size in zip(input.dims, value.shape, strict=True):
            wanted = dim if isinstance(dim, int) else sizes.setdefault(dim, max(size, 1))
            if dim != "_" and size != wanted:
                raise InputError(f"{expected}, got {size} where {wanted} should be in its shape")
        if input.type is Type.I32 and np.any((value < INT_MIN) | (value > INT_MAX)):
            raise InputError(f"{expected}, got values that 32 bits cannot hold")
        with np.errstate(over="ignore"):
            inputs[input.name] = value.astype(input.type.element)
    return inputs


def _as_array(value: Any) -> NDArray[Any]:
    try:
        if hasattr(value, "is_floating_point"):  # NumPy has no bf16
            value = (value.float() if value.is_floating_point() else value).numpy(force=True)
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # a sparse tensor, or a ragged list
        return np.empty((), object)


def at_random(variant: Variant, request: Request, seed: int = 0) -> Inputs:
    """They fit the way the spec uses them."""
    for input in of_mask(variant):
        sizes = (request.q_len if dim == "tokens" else dim for dim in input.dims)
        if math.prod(size for size in sizes if isinstance(size, int)) > _MOST_ELEMENTS:
            message = f"`{input.name}` is too large to fill with random values"
            remedy = "write `_` for a size that the call decides, or ask for fewer --tokens"
            raise SpecError(message, input.span, remedy)
    only = replace(variant, inputs=of_mask(variant))
    return make_inputs(only, Case((request,)), np.random.default_rng(seed))


def positions(variant: Variant, inputs: Inputs | None) -> dict[str, int]:
    """How many each table that is read at `q` or `k` covers, if it is given or of a fixed size."""
    found = {} if inputs is None else _slots(variant, inputs)
    for read in walk(variant.mask):
        if not isinstance(read, Read) or read.input in variant.slot_sources:
            continue
        name = read.input.name
        sizes = read.input.dims if inputs is None else inputs[name].shape
        for index, size in zip(read.indices, sizes, strict=True):
            if (position := position_of(index)) and isinstance(size, int):
                found[name] = min(found.get(name, INT_MAX), size * position[1])
    return found


def _slots(variant: Variant, inputs: Inputs) -> dict[str, int]:
    by_slot = (each for each in of_mask(variant) if each.by_slot)
    return {x.name: min(inputs[x.name].shape[axis] for axis in x.by_slot) for x in by_slot}


def size_of(variant: Variant, inputs: Inputs, name: str) -> int | None:
    """Of `tokens` or `requests`, if an input has that dimension."""
    sizes = (zip(each.dims, inputs[each.name].shape, strict=True) for each in of_mask(variant))
    return next((size for pairs in sizes for dim, size in pairs if dim == name), None)


def are_too_short(variant: Variant, inputs: Inputs, request: Request) -> bool:
    """Whether the mask would read past one's end, so that a call would give NaN."""
    if any(slots < request.kv_len for slots in _slots(variant, inputs).values()):
        return True
    plain = replace(variant, score=Builtin(Type.F32, variant.mask.span, "s"), sink=None)
    numbers = {"r": 0, "first_token": 0, "q_len": request.q_len, "length": request.kv_len}
    numbers |= {"range_start": 0, "range_stop": INT_MAX, "capacity": INT_MAX}
    names = {name: np.int32(n) for name, n in numbers.items()} | evaluate.bind_inputs(inputs)
    return bool(evaluate.run(candidates(plain), names | {"is_cut": np.False_})["spoiled"])
