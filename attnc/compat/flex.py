"""torch's `flex_attention`. Its mods are traced into a spec, which runs as the dense call."""

import json
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as theirs

from attnc.call.dispatch import AUTO, named, with_backward
from attnc.call.op import Op
from attnc.call.torch.backward import conformed, no_second_derivative, no_transforms
from attnc.call.torch.tensors import no_transform
from attnc.call.tracing import is_traced, keyed_target, target_key
from attnc.call.wording import describe, number, wrong, wrong_shape
from attnc.compat import block_masks, ops
from attnc.compat.dense import autocast
from attnc.compat.ops import FROM_ZERO
from attnc.compat.refusals import FLOATS, dtype_of, renamed, unsupported
from attnc.dsl.errors import InputError
from attnc.mods.compiling import CompiledRecording
from attnc.mods.recording import BATCH, HEAD, KEY, QUERY, SCORE, Mod, Recording, forms_of
from attnc.mods.translation import Frame, Steps, Translation, translate
from attnc.targets.views import dense_results

_THEIR_NAMES = {"q": "query", "k": "key", "v": "value"}
# The block of torch's mask for no mask, which suits any length.
_WHOLE = 1 << 30
_run_untraced = torch.compiler.disable(Recording.run)

# Each one's field, function and parameters.
Mods = list[tuple[str, Mod, tuple[int, ...]]]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
    target: Any = AUTO,
) -> Any:
    """`block_mask` comes from attnc's `create_block_mask` or torch's. Options tune only torch."""
    query, key, value = _prepared(query, key, value, enable_gqa)
    if return_aux is not None and return_lse:
        raise wrong("return_lse", "False beside `return_aux`", "True")
    if return_aux is not None and return_aux.max_scores:
        raise unsupported("return_aux", "`max_scores`")
    wants_lse = bool(return_lse if return_aux is None else return_aux.lse)

    mods = _masking(block_mask, query.shape, key.shape[2])
    if score_mod is not None:
        mods.append(("score", score_mod, (SCORE, BATCH, HEAD, QUERY, KEY)))
    recording = _recorded(mods, query, key)
    steps, tensors = tuple(recording.steps), recording.tensors
    for tensor in tensors:
        no_transform("score_mod", tensor)
    needs = [x.requires_grad for x in (query, key, value, *tensors)]
    has_gradient = torch.is_grad_enabled() and any(needs)
    if has_gradient and recording.stops_a_gradient():
        what = "changing a gradient by `detach`, `no_grad` or an `autograd.Function`"
        raise unsupported("score_mod", what, "do that to a captured tensor, outside the mod")

    if is_traced(query):
        from attnc.call.torch.recording import constant

        texts = constant(_as_text, steps), constant(target_key, target)
        call = *texts, query, key, value, tensors, scale
        if has_gradient:
            out, lse = torch.ops.attnc.differentiable_flex(*call, True)
        else:
            out, lse = torch.ops.attnc.flex(*call, wants_lse)
    else:
        out, lse = _attend(steps, target, query, key, value, tensors, scale, wants_lse)
    if return_aux is not None:
        return out, theirs.AuxOutput(lse=lse if wants_lse else None)
    return (out, lse) if wants_lse else out


def _prepared(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> list[Tensor]:
    for name, x in ("query", query), ("key", key), ("value", value):
        if not isinstance(x, Tensor) or x.ndim != 4 or x.is_nested:
            raise wrong(name, "a tensor of [batch, heads, length, dim]", describe(x))
    batch, heads = query.shape[:2]
    if key.shape[1] != heads and not enable_gqa:
        raise wrong("key", f"{heads} heads", str(key.shape[1]), "pass enable_gqa=True")
    if key.shape[0] == 1 and value.shape[0] == 1 and batch != 1:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    return [x if x.stride(3) == 1 else x.contiguous() for x in autocast(query, key, value)]


def _masking(mask: Any, shape: torch.Size, kv_len: int) -> Mods:
    if mask is None:
        return [("mask", lambda: True, ())]
    if not isinstance(mask, block_masks.BlockMask | theirs.BlockMask):
        raise wrong("block_mask", "a mask from `create_block_mask`", describe(mask))
    batch, heads, *lengths = (1, 1, *mask.shape)[-4:]
    suits = lengths == [shape[2], kv_len] or mask.BLOCK_SIZE[0] == _WHOLE
    if not (suits and (batch == 1 or batch >= shape[0]) and (heads == 1 or heads == shape[1])):
        dims = f"1 or {shape[0]}", f"1 or {shape[1]}", ("q_len", shape[2]), ("kv_len", kv_len)
        raise wrong_shape("block_mask", mask.shape, *dims)
    is_theirs = isinstance(mask, theirs.BlockMask)
    mod = block_masks.with_tables(mask, kv_len) if is_theirs else mask.mask_mod
    return [("mask", mod, (BATCH, HEAD, QUERY, KEY))]


def _recorded(mods: Mods, query: Tensor, key: Tensor) -> Recording:
    """If a mod breaks the graph, the loop makes Dynamo run this whole function eagerly."""
    is_compiling = torch.compiler.is_dynamo_compiling()
    device = query.device
    recording = CompiledRecording(device, query, key) if is_compiling else Recording(device)
    for field, mod, parameters in mods:
        run: Any = CompiledRecording.run if is_compiling else _run_untraced
        run(recording, field, mod, *parameters)
    return recording


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    steps: Steps,
    target: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tensors: list[Tensor],
    scale: float | None,
    wants_lse: bool,
) -> tuple[Tensor, Any]:
    op, _, inputs = _op_and_inputs(steps, target, query, value, tensors, scale)
    try:
        result = op.dense(query, key, value, return_lse=wants_lse, **inputs)
    except InputError as error:
        raise renamed(error, _THEIR_NAMES) from None
    return result if wants_lse else (result, None)


def _op_and_inputs(
    steps: Steps, target: Any, query: Tensor, value: Tensor, tensors: list[Tensor], scale: Any
) -> tuple[Any, Translation, dict[str, Any]]:
    forms = query.shape, value.shape, query.dtype, forms_of(tensors)
    op, translation = _resolved(steps, target, scale is not None, *forms)
    inputs = translation.inputs(tensors, query.device, wait=False)
    if scale is not None:
        inputs["dot_scale"] = number("scale", scale)
    return op, translation, inputs


@lru_cache(maxsize=1024)
def _resolved(
    steps: Steps, target: Any, is_scaled: bool, q_shape: Any, v_shape: Any, dtype: Any, forms: Any
) -> Any:
    (batch, heads, q_len, _), kv_len = q_shape, v_shape[2]
    frame = Frame((batch, heads, q_len, kv_len), "q" if q_len == kv_len else FROM_ZERO)
    translation = translate(steps, forms, frame)
    statements = *translation.statements, *[ops.SCALE] * is_scaled
    return _op(target, statements, q_shape, v_shape, dtype), translation


def _op(target: Any, statements: tuple[str, ...], q_shape: Any, v_shape: Any, dtype: Any) -> Op:
    sizes = q_shape[1], v_shape[1], q_shape[3], v_shape[3]
    names = "heads", "kv_heads", "head_dim", "value_dim", "dtype"
    word = dtype_of("query", torch.empty(0, dtype=dtype, device="meta"), FLOATS)
    return ops.compiled(target, statements, names, (*map(int, sizes), word))


def _as_text(steps: Steps) -> str:
    return json.dumps(steps)


@lru_cache(maxsize=1024)
def _from_text(text: str) -> Steps:
    def tuples(value: Any) -> Any:
        return tuple(map(tuples, value)) if isinstance(value, list) else value

    steps: Steps = tuples(json.loads(text))
    return steps


def _run(steps: str, target: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    """A graph holds steps and not a spec, which follows from the shapes that it is run on."""
    out, lse = _attend(_from_text(steps), keyed_target(target), *arguments)
    return out, out.new_empty(0, dtype=torch.float32) if lse is None else lse


def _results(steps: str, target: str, query: Tensor, _: Tensor, value: Tensor, *rest: Any) -> Any:
    variant = _op(keyed_target(target), (), query.shape, value.shape, query.dtype).variant
    out, lse = dense_results(variant, query)
    return out, lse if rest[-1] else lse.new_empty(0)


def _run_backward(steps: str, target: str, *arguments: Any) -> list[Tensor]:
    """Of `query`, `key`, `value`, and the captured tensors at the places `wanted`."""
    from attnc.torch_ops import backward_of

    query, key, value, tensors, scale, out, lse, d_out, d_lse, wanted = arguments
    tensors = [x.to(query.device) if at in wanted else x for at, x in enumerate(tensors)]
    call = _from_text(steps), keyed_target(target), query, value, tensors, scale
    op, translation, inputs = _op_and_inputs(*call)
    backward, places = backward_of(*op.identity, True), translation.tensors
    names = backward.wanted(name for name, (at, _) in places.items() if at in wanted)
    found = backward.gradients((query, key, value), (out, lse), (d_out, d_lse), (*names,), inputs)
    by_place = {places[name][0]: x for name, x in zip(names, found[3:], strict=True)}
    found[3:] = [by_place.get(at, query.new_zeros(())) for at in wanted]
    return list(map(conformed, found, _gradients(steps, target, *arguments)))


def _gradients(steps: str, target: str, *arguments: Any) -> list[Tensor]:
    query, key, value, tensors, *_, wanted = arguments
    return [torch.empty_like(x) for x in (query, key, value, *(tensors[at] for at in wanted))]


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    steps, target, query, key, value, tensors, ctx.scale, _ = inputs
    op = _op(keyed_target(target), (), query.shape, value.shape, query.dtype)
    with_backward(named(keyed_target(target)), query.device, op.variant)
    ctx.texts = steps, target
    ctx.wanted = [at for at, x in enumerate(tensors) if x.requires_grad]
    ctx.save_for_backward(query, key, value, *tensors, *output)


def _go_back(ctx: Any, *d_results: Tensor) -> tuple[Any, ...]:
    no_transforms(*d_results)
    query, key, value, *tensors, out, lse = ctx.saved_tensors
    call = *ctx.texts, query, key, value, tensors, ctx.scale
    found = torch.ops.attnc.flex_backward(*call, out, lse, *d_results, ctx.wanted)
    by_place = dict(zip(ctx.wanted, found[3:], strict=True))
    return None, None, *found[:3], [by_place.get(at) for at in range(len(tensors))], None, None


_library = torch.library.Library("attnc", "FRAGMENT")
_CALL = (
    "str steps, str target, Tensor query, Tensor key, Tensor value, Tensor[] tensors, float? scale"
)


def _define(name: str, rest: str, run: Any, fake: Any) -> None:
    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
    _library.define(f"{name}({_CALL}, {rest}", tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnc::{name}", fake, lib=_library)


_define("flex", "bool return_lse) -> (Tensor, Tensor)", _run, _results)
_define("differentiable_flex", "bool return_lse) -> (Tensor, Tensor)", _run, _results)
_define(
    "flex_backward",
    "Tensor out, Tensor lse, Tensor d_out, Tensor d_lse, int[] wanted) -> Tensor[]",
    _run_backward,
    _gradients,
)
torch.library.register_autograd(
    "attnc::differentiable_flex", _go_back, setup_context=_keep_for_backward, lib=_library
)
torch.library.register_autograd("attnc::flex_backward", no_second_derivative, lib=_library)
