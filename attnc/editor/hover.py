"""What a name in a spec means."""

import re

from attnc.dsl import names
from attnc.dsl.errors import SpecError
from attnc.dsl.library import prelude, prelude_formats
from attnc.dsl.source import Source
from attnc.dsl.spec_file import SpecFile
from attnc.explain.formulas import formulas

MEANINGS = {
    "heads": "Query heads.",
    "kv_heads": "KV heads: any divisor of `heads`.",
    "head_dim": "The width of a query and of a key, from 8 to 576.",
    "value_dim": "The width of a value and of the output.",
    "latent": "Whether a value is the first `value_dim` channels of its key, as in MLA.",
    "dtype": "The type of queries and output.",
    "kv_dtype": "The type or the format of the cache.",
    "v_dtype": "The type or the format of the values, where it is not the keys'.",
    "product_dtype": "The narrowest type in which a kernel may multiply: `dtype` or `fp8_e4m3`.",
    "layout": "Two caches, or one in a TPU's packing.",
    "page": "Tokens in a page of the cache.",
    "scale": "Multiplies the dot product: a constant or a scalar input.",
    "mask": "True where the query may see the key.",
    "score": "The logit, as a function of the scaled dot product `s`.",
    "sink": "One more logit in the softmax's denominator, with no value.",
    "keys": "An input that lists each row's keys, for sparse attention.",
    "key_block": "How many keys each entry of `keys` stands for.",
    "batch_invariant": "Whether a row's bits must not depend on the other requests.",
    "top": "How many positions an indexer picks for each row.",
    "q": "The query's place in its request's cache, from 0.",
    "k": "The key's place in its request's cache, from 0.",
    "h": "The query head, within this shard.",
    "g": "The KV head, within this shard.",
    "r": "The request's index in the batch.",
    "t": "The query's row in the packed batch.",
    "q_len": "The request's new tokens.",
    "kv_len": "All of the request's tokens, the new ones included.",
    "s": "The dot product times `scale` and `k_scale`; in `score` only.",
    "k_slot": "The key's slot in the cache, or its row if keys are unpaged.",
    "q_slot": "The slot of the query's own token.",
}
IN_A_FORMAT = {
    "store": "A part of a row: its type, its size, and what `append` writes to element `i`.",
    "value": "Channel `c` of the row, as attention reads it.",
    "planar": "Whether each part lies together for a whole page; or the first that lies apart.",
    "dim": "The row's width.",
    "x": "The new row, after `k_scale` or `v_scale`.",
    "i": "The element of the part that is being stored.",
    "c": "The channel that is being read.",
    "peak": "`peak(a, n)`: the largest magnitude of `n` channels of `x`, from `a`.",
    "low": "`low(a, n)`: the least of `n` channels of `x`, from `a`.",
    "high": "`high(a, n)`: the greatest of `n` channels of `x`, from `a`.",
    "clamp": "`clamp(y, least, most)`. Unlike `min` and `max`, it keeps a NaN.",
}


def hover(source: Source, line: int, column: int) -> str | None:
    """Markdown for the name at a place, counted from 0. It works in a file that has errors."""
    lines = source.text.split("\n")
    code = lines[line].partition("#")[0] if line < len(lines) else ""
    word = next((m[0] for m in re.finditer(r"\w+", code) if m.start() <= column < m.end()), None)
    if word is None:
        return None
    before = "\n".join([*lines[:line], code])
    if declared := _declaration(word, before) or _declaration(word, source.text):
        return f"```attn\n{declared}\n```"
    if word in prelude():
        return f"```attn\n{_declaration(word, prelude()[word].name.span.source.text)}\n```"
    texts = source.text, next(iter(prelude().values())).name.span.source.text
    if block := next(
        filter(None, (re.search(rf"format\s+{word}\s*{{[^}}]*}}", x) for x in texts)), None
    ):
        return f"```attn\n{block[0]}\n```"
    if re.search(r"\bformat\s+\w+\s*\{[^}]*$", "\n".join([*lines[:line], code[:column]])):
        return IN_A_FORMAT.get(word)
    if word in names.BUILTINS or word in names.SLOT_BUILTINS:
        return f"`{word}: {names.BUILTINS.get(word, 'i32')}`. {MEANINGS[word]}"
    if word not in MEANINGS:
        return None
    default = f"Default: `{names.FIELDS[word]}`." if names.FIELDS.get(word) else "Required."
    words = *names.CHOICES.get(word, ()), *(prelude_formats() if word in names.CACHE_TYPES else ())
    choices = f" One of: {', '.join(words)}." if words else ""
    derived = _intervals(source, before) if word == "mask" else ""
    return f"{MEANINGS[word]}{choices} {default}{derived}"


def _declaration(word: str, text: str) -> str | None:
    """The last one, with the comment on its line."""
    found = re.findall(rf"(?:^|[;{{])\s*((?:let|input|def|store)\s+{word}\b[^;}}\n]*)", text, re.M)
    return found[-1].strip() if found else None


def _intervals(source: Source, before: str) -> str:
    blocks = re.findall(r"^\s*(?:attention|indexer)\s+(\w+)", before, re.M)
    try:
        may = formulas(SpecFile(source).variant(blocks[-1]))["may"] if blocks else []
    except SpecError:
        return ""
    return "\n\nA row's kernels read only:\n```attn\n" + "\n".join(may) + "\n```" if may else ""
