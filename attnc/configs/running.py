"""Runs transformers' code for a model on a few tokens, and records each layer's attention."""

import inspect
import logging
import re
import warnings
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import eager_mask

from attnc.configs import layers
from attnc.configs.layers import Statements
from attnc.configs.reading import ConfigError, read, reason, shown
from attnc.configs.tracing import Trace, Value, make_weightless
from attnc.dsl.errors import AttncError
from attnc.integrations import KEY, model_spec
from attnc.integrations.transformers.attention import refuse_unknown

_NAME = "attnc_new"
# Masks are read from their predicates, so this need not pass a window.
_TOKENS = 7


@dataclass
class Model:
    config: Any
    notes: list[str]
    is_f16: bool
    spec: str | None  # its `attnc_spec`, which `layers` leaves out
    depth: int = 0
    layers: dict[int, Statements] = field(default_factory=dict)
    indexer: Statements | None = None


def observe(source: str) -> Model:
    notes: list[str] = []
    # Beside a GPU, a few models fetch a kernel from the Hub as they are built.
    no_kernels = patch("transformers.integrations.hub_kernels.get_kernel", side_effect=OSError)
    # The warnings are about weights and speed, and fake tensors log what they also raise.
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), no_kernels:
            config = read(source, notes)
            text = config.get_text_config(decoder=not config.is_encoder_decoder)
            is_f16 = (config.dtype or text.dtype) == torch.float16
            if (spec := model_spec.spec_of(config, text)) is not None:
                for each in config, text:
                    setattr(each, KEY, None)
            return _Recorder(Model(text, notes, is_f16, spec)).run(config)
    finally:
        logging.disable(logging.NOTSET)


def _build(config: Any, text: Any, notes: list[str]) -> Any:
    """The whole model, since the part that takes images may change the masks."""
    if config.is_encoder_decoder:
        raise ConfigError("it is an encoder-decoder, and only causal decoders are understood")
    for each in (config, text):
        for classes in (
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            *[transformers.MODEL_MAPPING] * (each is not config or "_text" in each.model_type),
        ):
            if type(each) in classes:
                maker: Any = classes[type(each)]
                options = {"attn_implementation": _NAME, "experts_implementation": "eager"}
                try:
                    with torch.device("meta"):
                        return maker._from_config(each, dtype="float32", **options)
                except KeyError as error:
                    raise ConfigError(layers.OWN_CODE) if _NAME in error.args else error from None
                except ImportError:
                    if each is text:
                        raise
                    notes.append("the masks are those of text; its other parts need a package")
                    break
    raise ConfigError("it is no language model, and only causal decoders are understood")


class _Recorder:
    def __init__(self, model: Model) -> None:
        self.model, self.trace = model, Trace(self._watch)
        self.layer: int | None = None

    def run(self, config: Any) -> Model:
        transformers.AttentionInterface.register(_NAME, self._attend)
        transformers.AttentionMaskInterface.register(_NAME, self._mask)
        try:
            built = _build(config, self.model.config, self.model.notes).eval()
            make_weightless(built)
            for name, module in built.named_modules():
                if number := re.fullmatch(r"(?:\D\w*\.)*(\d+)", name):
                    module.register_forward_pre_hook(partial(self._enter, int(number[1])))
            ids = torch.ones(1, _TOKENS, dtype=torch.long)
            # Given these, a model with images builds the masks that it would for images.
            names = inspect.signature(built.forward).parameters
            marks = {name: 0 * ids for name in names if name.endswith("token_type_ids")}
            with torch.no_grad(), self.trace:
                built(input_ids=ids, use_cache=False, **marks)
            self.layer = None
            if not self.model.layers:
                raise ConfigError("no layer has softmax attention that attnc can follow")
        except Exception as error:  # a model's code may raise anything
            cause = error if isinstance(error, AttncError) else f"its code raised {reason(error)}"
            cause = str(cause).removesuffix("; use another attn_implementation")
            where = "" if self.layer is None else f"layer {self.layer} of "
            raise ConfigError(f"no spec for {where}{shown(config.model_type)}: {cause}") from None
        return self.model

    def _enter(self, number: int, *hooked: object) -> None:
        self.layer, self.model.depth = number, max(number + 1, self.model.depth)

    def _mask(self, *, mask_function: Any, **keywords: Any) -> Tensor:
        keywords["allow_is_bidirectional_skip"] = False
        made: Tensor = eager_mask(mask_function=mask_function, **keywords)
        self.trace[made] = Value(made, layers.MASK, (mask_function,))
        return made

    def _attend(
        self,
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        *,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        indices: Tensor | None = None,
        is_causal: object = None,
        sliding_window: object = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        """As in eager attention, the mask overrules `is_causal` and `sliding_window`."""
        refuse_unknown(others)
        statements = layers.shape(self.trace[query], self.trace[key], self.trace[value], scaling)
        if softcap is not None:
            statements |= {"let cap": float(softcap), "score": "softcap(s, cap)"}
        if s_aux is not None:
            statements |= {"input sinks: f32[heads]": None, "sink": "sinks[h]"}
        mask = None if attention_mask is None else self.trace[attention_mask]
        # Beside `indices`, a mask that the layer made repeats them for kernels that take no list.
        if indices is None or (mask and mask.op == layers.MASK):
            statements |= layers.mask(mask)
        if indices is not None:
            top = getattr(self.model.config, "index_topk", 0)
            if not self.model.indexer or indices.shape[2:] not in ((top,), (min(top, _TOKENS),)):
                raise ConfigError("it picks its `indices` in a way that attnc cannot follow")
            statements |= {"let top": top, "input picks: i32[tokens, top]": None, "keys": "picks"}
        self._record(statements)
        return query.new_empty(1, _TOKENS, query.shape[1], value.shape[-1]), None

    def _watch(self, made: Value) -> None:
        match made:
            case Value(op=name) if "scaled_dot_product" in name:
                raise ConfigError(layers.OWN_CODE)
            case Value(op="topk"):
                self.model.indexer = layers.indexer(made.operands[0]) or self.model.indexer
            case Value(op="bmm", operands=[Value(op="_softmax") as weights, values]):
                if weights.tensor.shape[1:] == (_TOKENS, _TOKENS):
                    self._record(layers.written_out(weights, values))

    def _record(self, statements: Statements) -> None:
        if self.layer is None or self.model.layers.setdefault(self.layer, statements) != statements:
            raise ConfigError("its attention is not one kind for each numbered layer")
