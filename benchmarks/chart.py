"""Draw the ratios of the table that are against a peer, as bars on a logarithmic scale."""

import math
import re
from html import escape

_ROW = re.compile(
    r"\| (?P<work>.*?) \| .*? \| (?P<peer>.*?): .*? \| (?P<times>[\d.,]+) times \(target (?P<target>[\d.,]+)\)"
)
_LEFT, _DECADE, _STEP, _TOP = 650, 80, 24, 34
_DECADES = 4
_DETAIL = r" \(|, tokenizers"


def _x(times: float) -> float:
    return round(_LEFT + _DECADE * math.log10(times), 1)


def draw(lines: list[str]) -> str:
    rows = [found for line in lines if (found := _ROW.match(line.replace("`", "")))]
    width, height = _LEFT + _DECADES * _DECADE + 60, _TOP + _STEP * len(rows) + 30
    shapes = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    for power in range(_DECADES + 1):
        x = _x(10**power)
        shapes.append(f'<path d="M{x} {_TOP - 6}v{_STEP * len(rows) + 6}" stroke="#ddd"/>')
        shapes.append(f'<text x="{x}" y="{_TOP - 12}" text-anchor="middle" fill="#555">{10**power:,}×</text>')
    work = ""
    for number, row in enumerate(rows):
        y = _TOP + _STEP * number
        times, target = (float(row[name].replace(",", "")) for name in ("times", "target"))
        work = work if row["work"] == "The same" else row["work"].split(" (")[0]
        label = escape(f"{work}, beside {re.split(_DETAIL, row['peer'])[0]}")
        colour, start = "#2f6db5" if times >= target else "#c8681f", min(_x(times), _LEFT)
        shapes += [
            f'<text x="{_LEFT - 24}" y="{y + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{start}" y="{y + 2}" width="{abs(_x(times) - _LEFT):.1f}" height="16" fill="{colour}"/>',
            f'<path d="M{_x(target)} {y}v20" stroke="#111" stroke-width="2"/>',
            f'<text x="{max(_x(times), _x(target)) + 6}" y="{y + 14}">{times:,g}</text>',
        ]
    legend = "How many times faster riffle is. The black mark is the target; orange falls short of it."
    shapes.append(f'<text x="{width / 2}" y="{height - 8}" text-anchor="middle" fill="#555">{legend}</text>')
    font = 'font-family="sans-serif" font-size="12"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {font}>'
    return "\n".join([opening, *shapes, "</svg>\n"])
