"""FlexAttention's mods as text, for a `.attn` file."""

import inspect
import re
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from attnc.compat.ops import FROM_ZERO
from attnc.dsl import names
from attnc.dsl.library import prelude
from attnc.mods.recording import BATCH, HEAD, KEY, QUERY, SCORE, Mod, Recording
from attnc.mods.translation import Frame, Overflowing, Translation

# What may be assumed of the batch, the heads and the lengths, the most first.
_ROWS, _HEADS, _LENGTHS = 1024, (256, 16, 8), [2**n for n in range(24, 9, -1)]
_TAKEN = {*names.FUNCTIONS, *names.CALL_KEYWORDS, *names.WORDS, "v", "inf", "input", "let"}
_TAKEN |= {"attention", "indexer", "use", "extends", "super", "true", "false", "none"}


class Statements(str):
    """Part of a block. `inputs` has the tensor for each input that it declares."""

    inputs: dict[str, Any]


def flex_spec(
    mask_mod: Mod | None = None, score_mod: Mod | None = None, *, same_lengths: bool = False
) -> Statements:
    """With `same_lengths`, there are as many queries as keys, so `q_idx` is plain `q`."""
    recording = Recording(torch.device("cpu"))
    recording.run("mask", mask_mod or (lambda *_: True), BATCH, HEAD, QUERY, KEY)
    if score_mod is not None:
        recording.run("score", score_mod, SCORE, BATCH, HEAD, QUERY, KEY)
    known = {id(x): name for name, x in _variables([mask_mod, score_mod], set())}
    chosen: list[str] = []
    for at, tensor in enumerate(recording.tensors):
        name = known.get(id(tensor), "")
        is_free = not (name in _TAKEN or name in prelude() or names.reserved_as(name))
        is_plain = re.fullmatch(r"(?![xt]\d+$)[A-Za-z_]\w{0,50}", name, re.ASCII)
        chosen.append(name if is_free and is_plain and name not in chosen else f"t{at}")

    translation, limits = _widest(recording, "q" if same_lengths else FROM_ZERO, tuple(chosen))
    limits += [f"abs({name}) <= {most}" for name, (_, most) in translation.tensors.items() if most]
    notes = [f"# Ints fit 32 bits for {' and '.join(limits)}."] * bool(limits)
    text = Statements("".join(f"{line}\n" for line in (*notes, *translation.statements)))
    text.inputs = {
        name: translation.converted(name, recording.tensors, True) for name in translation.tensors
    }
    return text


def _widest(recording: Recording, q: str, inputs: tuple[str, ...]) -> tuple[Translation, list[str]]:
    """For the largest sizes at which no int overflows. It says those that are not the usual."""
    for heads, length in product(_HEADS, _LENGTHS):
        limits = [f"heads up to {heads}"] * (heads < _HEADS[0])
        limits += [f"lengths up to {length}"] * (length < _LENGTHS[0])
        try:
            return recording.translated(
                Frame((_ROWS, heads, length, length), q, "k", inputs)
            ), limits
        except Overflowing as error:
            last = error
    raise last


def _variables(value: Any, seen: set[int], name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors that functions capture, by their names there."""
    if isinstance(value, Tensor):
        yield name, value
    elif id(value) not in seen:
        seen.add(id(value))
        inside: list[tuple[Any, Any]] = []
        if inspect.isfunction(value):
            found = inspect.getclosurevars(value)
            inside = [*found.globals.items(), *found.nonlocals.items()]
        elif isinstance(value, tuple | list | dict):
            inside = [*value.items()] if isinstance(value, dict) else [("", x) for x in value]
        for key, each in inside:
            yield from _variables(each, seen, str(key))
