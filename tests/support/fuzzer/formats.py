"""Cache formats that suit a drawn block: the prelude's, and new ones."""

from contextlib import suppress
from pathlib import Path

from attnc import SpecError, dsl
from attnc.dsl.elements import Element
from attnc.dsl.library import prelude_formats

ODD_FORMATS = (Path(__file__).parents[1] / "formats.attn").read_text()
CODES = [Element(name) for name in ["i8", "u8", "i4", "u4", "e4m3", "e4m3fnuz", "e5m2", "e2m1"]]
SCALES = ["f32", "f32", "f16", "bf16", "e8m0", "e5m2", "e4m3"]


def draw_formats(rng, body, lacks):
    """The text of any new formats, and the block's statements with its caches' changed."""
    fields = dict(line.split(" = ", 1) for line in body if " = " in line)
    kept = [line for line in body if not line.startswith(("kv_dtype", "layout"))]
    text, caches = "", {"kv_dtype": "head_dim"}
    if not fields.keys() & {"latent", "top"}:
        caches["v_dtype"] = "value_dim"
    for field, width in caches.items():
        dim, name = int(fields[width]), f"for_{field}"
        if field == "v_dtype" and fields["head_dim"] == fields[width] and rng.random() < 0.6:
            break
        known = [*prelude_formats(), *(x for x in ("bf16", "f16", "f32") if x != lacks)]
        if rng.random() < 0.5 and _fits("", chosen := rng.choice(known), dim):
            name = chosen
        else:
            while not _fits(drawn := _format(rng, name, dim), name, dim):
                pass
            text += drawn
        kept.append(f"{field} = {name}")
    return text, kept


def _fits(text, name, dim):
    with suppress(SpecError):
        block = f"attention a {{ heads = 1; head_dim = {dim}; kv_dtype = {name} }}"
        return bool(dsl.parse(text + block).variant())
    return False


def _format(rng, name, dim):
    """Codes in groups that share a scale, perhaps after wide channels, in any order of parts."""
    wide = rng.choice([0, 0, 0, 3, 8, 64])
    count = max(dim - wide, 1)
    sizes = [n for n in (2, 5, 8, 16, 24, 32, 64, 128) if count % n == 0]
    group, codes = rng.choice([*sizes, count, count]), rng.choice(CODES)
    top = min(codes.largest, 448)
    # The element that holds a channel, and the channel that an element holds.
    at, held = "n", "i"
    if rng.random() < 0.15:
        at, held = f"{count - 1} - n", f"({count - 1} - i)"
    new, own, run = f"x[{wide} + {held}]", f"{held} // {group}", f"{wide} + {group} * i, {group}"
    value = f"codes[{at}] * step[n // {group}]"
    if codes.is_signed:
        step, code = f"peak({run})", f"{new} / step[{own}]"
        parts = []
    else:
        step, code = f"high({run}) - low({run})", f"({new} - least[{own}]) / step[{own}]"
        parts = [f"least: {rng.choice(['f16', 'bf16', 'f32'])}[{count // group}] = low({run})"]
        value += f" + least[n // {group}]"
    scale = rng.choice(SCALES)
    floor = 2e-3 if scale == "e4m3" else 1e-4  # one that rounded to 0 would store NaN codes
    parts += [f"step: {scale}[{count // group}] = max(({step}) / {top}, {floor})"]
    parts += [f"codes: {codes}[{count}] = {code}"]
    if wide:
        parts += [f"wide: {rng.choice(['bf16', 'f16', 'f32', 'e4m3'])}[{wide}] = x[i]"]
        value = f"wide[c] if c < {wide} else {value}"
    if rng.random() < 0.2:
        parts += [f"spare: u8[{rng.choice([1, 2, 12])}] = i"]
    parts = rng.sample(parts, len(parts)) if rng.random() < 0.5 else parts[::-1]
    planar = rng.choice(["false"] * 3 + ["true", parts[-1].partition(":")[0]])
    lines = [*(f"store {part}" for part in parts), f"let n = c - {wide}", f"value = {value}"]
    return "\n  ".join([f"format {name} {{", *lines, f"planar = {planar}"]) + "\n}\n"
