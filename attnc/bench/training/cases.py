"""Sixteen layers that people train, each as a spec and as rivals take it. Needs no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from attnc.bench.recognise import figures_of
from attnc.bench.suite import TRAINING, Batch, Case, Mods
from attnc.dsl.ir import Variant

FORWARD, DETERMINISTIC = "training_forward", "training_deterministic"
# A spec of the user's is timed on these: the rows of a batch, and their length.
SHAPES = {"1k": (16, 1024), "8k": (2, 8192), "32k": (1, 32768)}

# Drawn once, evenly in their logarithm from 64 to 8,192. The last is cut off by the row's end.
_DOCUMENTS = (
    *(711, 2660, 98, 121, 284, 1387, 690, 4956, 583, 1375, 347, 449, 71),
    *(145, 266, 792, 1889, 3104, 139, 251, 1747, 5428, 439, 4448, 489),
)


def bundled() -> Iterator[Case]:
    yield _case("causal_8k", (2, 8192), (32, 8, 128))
    yield _case("causal_1k", (16, 1024), (32, 8, 128))
    yield _case("causal_d64", (4, 4096), (32, 32, 64))
    yield _case("causal_d256", (2, 8192), (16, 4, 256))
    yield _case("mla_192", (2, 8192), (16, 16, 192), "value_dim = 128")
    yield _case("full_16k", (1, 16384), (24, 24, 128), "mask = true", causal=False)
    yield _case("window_4k", (1, 32768), (32, 8, 128), "mask = window(4096)", window=4096)
    local = "input sinks: f32[heads]", "sink = sinks[h]", "mask = window(128)"
    yield _case("gpt_oss_local", (2, 8192), (64, 8, 64), *local, window=128, sink=True)
    yield _case("softcap", (2, 8192), (32, 16, 128), "score = softcap(s, 50.0)", softcap=50.0)
    packed = "input doc: i32[requests, _]", "mask = causal and doc[r, q] == doc[r, k]"
    yield _case(
        "documents", (1, 32768), (32, 8, 128), *packed, mask=_same_document, documents=_DOCUMENTS
    )
    prefix = "mask = causal or k < 1000"
    yield _case("prefix_lm", (4, 4096), (32, 8, 128), prefix, causal=False, mask=_prefix)
    slopes = "score = s - 2.0 ** (-8 * (h + 1) / heads) * (q - k)"
    yield _case("alibi", (2, 8192), (32, 32, 128), slopes, score=partial(_alibi, 32))
    bias = (
        "input bias: f32[heads, 257]",
        "mask = true",
        "score = s + bias[h, min(max(k - q, -128), 128) + 128]",
    )
    yield _case("learned_bias", (8, 2048), (16, 16, 64), *bias, causal=False, score=_biased)
    yield block_diffusion("block_diffusion", 2, (32, 8, 128), tokens=4096, block=16)
    yield grid("image_2d", 2, (16, 16, 64), (128, 8), (128, 8))
    yield grid("video_3d", 1, (24, 24, 128), (16, 2), (48, 8), (48, 8))


def of_variants(variants: Sequence[Variant]) -> Iterator[Case]:
    for variant in variants:
        mods = _mods_of(variant)
        for name, shape in SHAPES.items():
            yield _dense(f"{variant.name}_{name}", variant.listing, shape, mods)


def lines(case: Case) -> tuple[Case, Case, Case]:
    """What one case times: the forward pass, both passes, and both in deterministic mode."""
    stem = case.name.rpartition("/")[0]
    forward = replace(case, name=f"{stem}/forward", part=FORWARD)
    fixed = replace(case, name=f"{stem}/deterministic", part=DETERMINISTIC, baseline=case.name)
    return forward, case, fixed


def block_diffusion(
    name: str, batch: int, heads: tuple[int, int, int], tokens: int, block: int
) -> Case:
    """A row is a noised text and then the clean one. A noised block sees itself and the clean
    blocks before it, and a clean block sees the clean ones up to itself.
    """
    statements = (
        f"let mine = q % {tokens} // {block}",
        f"let theirs = k % {tokens} // {block}",
        f"let noised = q < {tokens}",
        f"mask = (noised and k < {tokens} and theirs == mine)"
        f" or (noised and k >= {tokens} and theirs < mine)"
        f" or (q >= {tokens} and k >= {tokens} and theirs <= mine)",
    )
    mask = partial(_diffusion, tokens, block)
    return _case(name, (batch, 2 * tokens), heads, *statements, causal=False, mask=mask)


def grid(name: str, batch: int, heads: tuple[int, int, int], *axes: tuple[int, int]) -> Case:
    """Neighbourhood attention. Each axis, outermost first, has a size and a reach to both sides.
    At a border the neighbourhood moves inwards, and keeps its size.
    """
    terms, length = list[str](), 1
    for axis, (size, reach) in reversed(list(enumerate(axes))):
        digit = f" // {length}" * (length > 1) + f" % {size}" * (axis > 0)
        centre = f"min(max(q{digit}, {reach}), {size - 1 - reach})"
        terms.insert(0, f"abs({centre} - k{digit}) <= {reach}")
        length *= size
    statement, mask = "mask = " + " and ".join(terms), partial(_neighbours, axes)
    return _case(name, (batch, length), heads, statement, causal=False, mask=mask)


def _case(
    name: str, shape: tuple[int, int], heads: tuple[int, int, int], *statements: str, **mods: Any
) -> Case:
    sizes = "heads = {}; kv_heads = {}; head_dim = {}".format(*heads)
    body = "".join(f"  {line}\n" for line in (sizes, *statements))
    return _dense(name, f"attention {name} {{\n{body}}}\n", shape, Mods(**mods))


def _dense(name: str, spec: str, shape: tuple[int, int], mods: Mods | None) -> Case:
    lengths = (shape[1],) * shape[0]
    return Case(f"{name}/both", spec, None, Batch(lengths, lengths), TRAINING, mods=mods)


def _mods_of(variant: Variant) -> Mods | None:
    """The dense call does not depend on the cache's format, and rivals take any value width."""
    plain = replace(variant, kv_dtype=variant.dtype, value_dim=variant.head_dim)
    figures = None if variant.latent or variant.keys else figures_of(plain)
    if figures is None:
        return None
    mods = Mods(window=figures.window, softcap=figures.softcap, sink=figures.sink)
    if not (figures.keep_first or figures.chunk):
        return mods
    mask = partial(_local, figures.window, figures.keep_first, figures.chunk)
    return replace(mods, window=0, mask=mask)


# FlexAttention's functions, with the spec's inputs first. They use only methods of tensors.


def _local(window: int, kept: int, chunk: int, inputs: Any, r: Any, q: Any, k: Any) -> Any:
    seen = (q - k < window) | (k < kept) if window else k >= 0
    return seen & (q // chunk == k // chunk) if chunk else seen


def _same_document(inputs: Any, r: Any, q: Any, k: Any) -> Any:
    return inputs["doc"][r, q] == inputs["doc"][r, k]


def _prefix(inputs: Any, r: Any, q: Any, k: Any) -> Any:
    return (k < 1000) | (k <= q)


def _diffusion(tokens: int, block: int, inputs: Any, r: Any, q: Any, k: Any) -> Any:
    mine, theirs = q % tokens // block, k % tokens // block
    own = (theirs == mine) & ((q < tokens) == (k < tokens))
    return own | ((k >= tokens) & (theirs < mine))


def _neighbours(axes: tuple[tuple[int, int], ...], inputs: Any, r: Any, q: Any, k: Any) -> Any:
    seen = k >= 0
    for size, reach in axes[::-1]:
        seen = seen & (((q % size).clamp(reach, size - 1 - reach) - k % size).abs() <= reach)
        q, k = q // size, k // size
    return seen


def _alibi(heads: int, inputs: Any, s: Any, h: Any, q: Any, k: Any) -> Any:
    return s + (k - q) * ((h + 1) * (-8 / heads)).exp2()


def _biased(inputs: Any, s: Any, h: Any, q: Any, k: Any) -> Any:
    return s + inputs["bias"][h, (k - q + 128).clamp(0, 256)]
