"""A run's speed-ups as an SVG chart: a bar a case, from 1 on a logarithmic axis."""

from collections.abc import Mapping, Sequence
from math import ceil, floor, log2
from xml.sax.saxutils import escape

from attnc.bench.results import CaseResult

# There is no background, so every colour is a middle tone with a contrast of 3 or more against
# both white and black.
_INK, _FASTER, _SLOWER = "#747d87", "#2f81f7", "#d9650d"
_ROW, _LETTER, _PLOT, _TOP = 16, 6.8, 400, 44
# How the chart of any release starts.
MARK = rb'<svg [^>]*>\s*<text x="0" y="12">Speed-up over the rival\.'


def chart(titled: Mapping[str, Sequence[CaseResult]]) -> str:
    """Empty if no case has a speed-up."""
    groups = {
        title: kept for title, part in titled.items() if (kept := [r for r in part if r.speedup])
    }
    if not groups:
        return ""
    results = [result for group in groups.values() for result in group]
    values = [v for r in results for v in (r.speedup, r.speedup_with_planning) if v]
    # The axis runs between half-steps of a doubling, and always holds 1.
    low = floor(2 * log2(min([*values, 1])))
    high = max(ceil(2 * log2(max([*values, 1]))), low + 1)
    left = round(_LETTER * max(map(len, [*groups, *(result.case for result in results)]))) + 16
    width, height = left + _PLOT + 70, _TOP + _ROW * (len(results) + len(groups)) + 8

    def x(speedup: float) -> float:
        return round(left + _PLOT * (2 * log2(speedup) - low) / (high - low), 1)

    parts = [_text(0, 12, "Speed-up over the rival. Bar: with a shared plan. Ring: with planning.")]
    for step in range(low, high + 1):
        tick = 2 ** (step / 2)
        faint = ' opacity=".25"' if step else ""
        parts.append(f'<path d="M{x(tick)} {_TOP - 6}V{height}" stroke="{_INK}"{faint}/>')
        if high - low <= 10 or step % 2 == 0:
            parts.append(_text(x(tick), _TOP - 10, f"{tick:.3g}", ' text-anchor="middle"'))
    y = _TOP - 4
    for title, group in groups.items():
        parts.append(_text(0, y := y + _ROW, title, ' font-weight="bold"'))
        for result in group:
            assert result.speedup is not None
            y += _ROW
            start, stop = sorted((x(1), x(result.speedup)))
            colour = _FASTER if result.speedup >= 1 else _SLOWER
            parts.append(_text(8, y, result.case))
            parts.append(f'<path d="M{start} {y - 4}H{stop}" stroke="{colour}" stroke-width="11"/>')
            if result.speedup_with_planning:
                place = f'cx="{x(result.speedup_with_planning)}" cy="{y - 4}"'
                parts.append(f'<circle {place} r="2.5" fill="#fff" stroke="#333"/>')
            parts.append(_text(left + _PLOT + 24, y, f"{result.speedup:.2f}"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="{_INK}">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}"{attributes}>{escape(words)}</text>'
