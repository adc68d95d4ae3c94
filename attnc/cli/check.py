"""`attnc check`."""

import textwrap
from dataclasses import asdict
from typing import Any

from attnc.cli import options
from attnc.cli.options import option
from attnc.cli.output import finish
from attnc.cli.selection import Selected, select_variants, show_doubts
from attnc.dsl.errors import count
from attnc.dsl.ir import Variant
from attnc.proof import Proof, Verdict, prove

_FIELDS = ("heads", "kv_heads", "head_dim", "value_dim", "latent", "page")
_TYPES = ("dtype", "kv_dtype", "v_dtype")


def check(
    specs: list[str] = options.SPECS,
    name: str | None = options.NAME,
    settings: list[str] | None = options.SET,
    as_json: bool = options.JSON,
    prove: bool = option("--prove", "Also prove that the right keys are skipped. Needs z3.", False),
    time_limit: float = option("--time-limit SECONDS", "For each variant's proof.", 60, min=0),
) -> None:
    """Parse and type-check specs, and warn of likely slips."""
    selected, errors = select_variants(specs, name, settings)
    width = max((len(each.variant.name) for each in selected), default=0)
    variants, all_proved = [], True
    for each in selected:
        variants.append(_fields(each))
        proof = _proof(each.variant, time_limit) if prove else None
        holds = proof is None or proof.verdict is Verdict.PROVED
        all_proved &= holds
        if proof:
            variants[-1]["proof"] = asdict(proof)
        if not as_json:
            verdict = "ok" if holds else "NO"
            print(f"{verdict}  {each.variant.name:{width}}  {_summary(each.variant)}")
            if proof:
                print(textwrap.indent(_account(proof), "    "), flush=True)
    doubts = show_doubts(selected, as_json)
    finish(as_json, errors, passed=all_proved, variants=variants, warnings=doubts)


def _proof(variant: Variant, seconds: float) -> Proof:
    # Refusing a spec must be quick, and needs no code generator.
    from attnc.codegen.program import lower

    # An indexer has no backward pass, and listed keys have no walk along queries.
    transposed = [] if variant.is_indexer or variant.keys else [lower(variant, along="q")]
    return prove(lower(variant), *transposed, seconds=seconds)


def _account(proof: Proof) -> str:
    if proof.verdict is Verdict.PROVED:
        return f"proved: {count(proof.claims, 'claim')} about the keys that are skipped or unmasked"
    if proof.verdict is Verdict.UNDECIDED:
        return f"undecided whether {proof.claim}: {proof.detail}"
    return f"refuted that {proof.claim}. This is a fault in attnc, not in the spec.\n{proof.detail}"


def _summary(variant: Variant) -> str:
    caches = dict.fromkeys(map(str, (variant.kv_dtype, variant.v_dtype)))
    words = [
        f"heads {variant.heads}/{variant.kv_heads}",
        f"dims {variant.head_dim}/{variant.value_dim}",
        f"{variant.dtype}/{'/'.join(caches)}",
        f"page {variant.page}",
    ]
    if variant.is_indexer:
        words[:2] = (
            f"indexer of top {variant.top}",
            f"heads {variant.heads}, dim {variant.head_dim}",
        )
    elif variant.latent:
        words.append("latent")
    if variant.declared_inputs:
        words.append("inputs " + " ".join(declared.name for declared in variant.declared_inputs))
    return ", ".join(words)


def _fields(selected: Selected) -> dict[str, Any]:
    variant = selected.variant
    return {
        "name": variant.name,
        "spec": selected.spec,
        **{field: getattr(variant, field) for field in _FIELDS},
        **{field: str(getattr(variant, field)) for field in _TYPES},
        **({"top": variant.top} if variant.is_indexer else {}),
        "inputs": [
            {"name": i.name, "type": i.type, "dims": i.written_dims}
            for i in variant.declared_inputs
        ],
    }
