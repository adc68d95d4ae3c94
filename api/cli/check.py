"""`attnc check`."""

from typing import Any

from attnc.cli.output import finish
from attnc.cli.selection import Json, Name, Selected, Settings, Specs, select_variants
from attnc.dsl.ir import Variant

_FIELDS = ("heads", "kv_heads", "head_dim", "value_dim", "latent", "dtype", "kv_dtype", "page")


def check(
    specs: Specs, name: Name = None, settings: Settings = None, as_json: Json = False
) -> None:
    """Parse and type-check specs."""
    selected, errors = select_variants(specs, name, settings)
    if not as_json:
        width = max((len(each.variant.name) for each in selected), default=0)
        for each in selected:
            print(f"ok  {each.variant.name:{width}}  {_summary(each.variant)}")
    finish(as_json, errors, variants=list(map(_fields, selected)))


def _summary(variant: Variant) -> str:
    words = [
        f"heads {variant.heads}/{variant.kv_heads}",
        f"dims {variant.head_dim}/{variant.value_dim}",
        f"{variant.dtype}/{variant.kv_dtype}",
        f"page {variant.page}",
    ]
    if variant.latent:
        words.append("latent")
    if variant.inputs:
        words.append("inputs " + " ".join(declared.name for declared in variant.inputs))
    return ", ".join(words)


def _fields(selected: Selected) -> dict[str, Any]:
    variant = selected.variant
    return {
        "name": variant.name,
        "spec": selected.spec,
        **{field: getattr(variant, field) for field in _FIELDS},
        "inputs": [{"name": i.name, "type": i.type, "dims": i.dims} for i in variant.inputs],
    }
