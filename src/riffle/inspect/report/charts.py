"""Charts as inline SVG. Widths are percentages and heights pixels, so text keeps its size on any screen."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from riffle.annotators import quality
from riffle.inspect.report.markup import Fragment, Html, join, note, tag
from riffle.inspect.report.sketch import Counts, Floats, Sketch
from riffle.inspect.report.tally import BUCKETS, GROUPS
from riffle.inspect.report.wording import percent
from riffle.phrases import many

_TOP, _BASE, _HEIGHT = 8, 128, 148
_BAR_HEIGHT = 12
_MOST_BINS = 60
# Without it, rounding leaves a line of background between some neighbours.
_OVERLAP = 0.0005
# A bar that is this many times the next tallest is cut short, or it would flatten the others.
_SPIKE = 4

_GROUP_OF_BUCKET: list[int] = quality.categories(np.arange(BUCKETS, dtype=np.int32)).tolist()
# Outliers beyond this share at each end join the end bars, so that they cannot squeeze the rest into one.
_TAIL = 0.001
# On a linear axis, a median this close to the left end leaves nothing to see.
_SKEWED = 0.05
# Nearer the limits of a float, the width of the axis would overflow or vanish.
_LARGEST, _SMALLEST = 1e300, 1e-300
_MOST_TICKS = 6


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    is_log: bool

    @classmethod
    def for_scores(cls, sketch: Sketch, cuts: Sequence[float]) -> "Axis":
        ends = (sketch.quantile(_TAIL), sketch.quantile(1 - _TAIL), *cuts)
        low, high = (min(max(end, -_LARGEST), _LARGEST) for end in (min(ends), max(ends)))
        if high - low <= max(abs(high) * 1e-9, _SMALLEST):
            margin = max(abs(high), 1) / 2
            return cls(low - margin, high + margin, False)
        if low >= 0 and sketch.quantile(0.5) - low < _SKEWED * (high - low):
            positive = low or min([*sketch.values[sketch.values > 0][:1].tolist(), *(c for c in cuts if c > 0), high])
            if _SMALLEST < positive <= high / 100:
                return cls(positive, high, True)
        return cls(low, high, False)

    @classmethod
    def for_lengths(cls, sketch: Sketch) -> "Axis":
        low, high = math.log10(max(sketch.least, 1)), math.log10(max(sketch.greatest, 1))
        return cls(10.0 ** math.floor(low), 10.0 ** (math.floor(high) + 1), True)

    def place(self, values: Floats | Sequence[float]) -> Floats:
        """From 0 at the left end to 1 at the right."""
        points = np.concatenate([[self.low, self.high], np.clip(values, self.low, self.high)])
        points = np.log10(points) if self.is_log else points
        return (points[2:] - points[0]) / (points[1] - points[0])

    def ticks(self) -> list[float]:
        if self.is_log:
            # The slack keeps 1e-5 on an axis that starts a rounding error above it.
            powers = range(math.ceil(math.log10(self.low) - 0.01), math.floor(math.log10(self.high) + 0.01) + 1)
            return [10.0**power for power in powers[:: math.ceil(len(powers) / _MOST_TICKS)]]
        least = (self.high - self.low) / (_MOST_TICKS - 1)
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
        return [index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def colour_of(group: int) -> str:
    return GROUPS[group].lower()


def swatch(label: str, colour: str) -> Html:
    return tag("span", tag("i", class_=colour), label, class_="swatch")


def legend(entries: Iterable[tuple[str, str]]) -> Html:
    return tag("p", (swatch(label, colour) for label, colour in entries), class_="legend")


def stacked_bar(parts: Iterable[tuple[str, str, int]], whole: int) -> Html:
    """Each part is a label, a colour and a count."""
    boxes, labels, left = [], [], 0
    for label, colour, count in parts:
        if count:
            labels.append(f"{label}: {many(count, 'row')}")
            boxes.append(_box(left / whole, (left + count) / whole, 0, _BAR_HEIGHT, colour, labels[-1]))
            left += count
    return _picture("; ".join(labels) or "no rows", _BAR_HEIGHT, boxes)


def histogram(name: str, sketch: Sketch, axis: Axis, cuts: Sequence[float] = (), most_bins: int = _MOST_BINS) -> Html:
    bins = min(most_bins, max(12, round(2 * sketch.size**0.5)))
    indices = np.minimum((axis.place(sketch.values) * bins).astype(np.int64), bins - 1)
    counts: list[int] = np.bincount(indices, sketch.counts, bins).astype(np.int64).tolist()
    second, tallest = sorted(counts)[-2:]
    ceiling = 2 * second if tallest > _SPIKE * second > 0 else tallest
    places: list[float] = axis.place(cuts).tolist()
    borders = [place for bucket, place in enumerate(places) if _is_border(bucket)]

    lines = [_upright(place, "border" if _is_border(bucket) else "cut") for bucket, place in enumerate(places)]
    bars = []
    for index, count in enumerate(counts):
        start, end = index / bins, (index + 1) / bins
        # A bar that straddles two categories changes colour at their border.
        for left, right in pairwise([start, *(x for x in borders if start < x < end), end] if count else []):
            bucket = int(np.searchsorted(places, (left + right) / 2))
            colour = colour_of(_GROUP_OF_BUCKET[bucket]) if cuts else "plain"
            bars.append(_column(left, right, min(count / ceiling, 1), colour, many(count, "row")))
    ticks = axis.ticks()
    labels = [_label(place, _tick_text(tick)) for tick, place in zip(ticks, axis.place(ticks).tolist(), strict=True)]
    remarks = [
        "The axis is logarithmic. " * axis.is_log,
        f"The tallest bar, {percent(tallest, sketch.size)} of the rows, is cut short." * (ceiling < tallest),
    ]
    picture = _picture(f"Histogram of {name}", _HEIGHT, bars, lines, _level(0, "base"), labels)
    return join(picture, note(remarks) if any(remarks) else None)


def bucket_chart(name: str, counts: Counts) -> Html:
    total = int(counts.sum())
    ceiling = max(int(counts.max()), 2 * total / BUCKETS)
    bars = [
        _column(
            (bucket + 0.08) / BUCKETS,
            (bucket + 0.92) / BUCKETS,
            count / ceiling,
            colour_of(_GROUP_OF_BUCKET[bucket]),
            f"Bucket {bucket}: {many(count, 'row')}",
        )
        for bucket, count in enumerate(counts.tolist())
        if count
    ]
    firsts = [0, *(bucket + 1 for bucket in range(BUCKETS - 1) if _is_border(bucket))]
    labels = [tag("text", b, x=_across((b + 0.5) / BUCKETS), y=_HEIGHT - 4, text_anchor="middle") for b in firsts]
    lines = [_level(0, "base"), _level(total / BUCKETS / ceiling, "due")]
    return _picture(f"Rows in each bucket of {name}", _HEIGHT, bars, lines, labels)


def _is_border(bucket: int) -> bool:
    """Whether the cut above it parts two categories."""
    return _GROUP_OF_BUCKET[bucket] != _GROUP_OF_BUCKET[bucket + 1]


def _picture(description: str, height: int, *shapes: Fragment) -> Html:
    return tag("svg", *shapes, width="100%", height=height, role="img", aria_label=description)


def _across(share: float) -> str:
    return f"{100 * share:.2f}%"


def _box(left: float, right: float, top: float, bottom: float, colour: str, title: str) -> Html:
    width = min(right + _OVERLAP, 1) - left
    place = {"x": _across(left), "width": _across(width), "y": f"{top:.1f}", "height": f"{bottom - top:.1f}"}
    return tag("rect", tag("title", title), class_=colour, **place)


def _column(left: float, right: float, share: float, colour: str, title: str) -> Html:
    """At least a pixel high, so that one row differs from none."""
    return _box(left, right, _BASE - max(share * (_BASE - _TOP), 1), _BASE, colour, title)


def _upright(place: float, kind: str) -> Html:
    return tag("line", x1=_across(place), x2=_across(place), y1=0, y2=_BASE, class_=kind)


def _level(share: float, kind: str) -> Html:
    height = f"{_BASE - share * (_BASE - _TOP):.1f}"
    return tag("line", x1=0, x2="100%", y1=height, y2=height, class_=kind)


def _tick_text(tick: float) -> str:
    """Short enough for a phone, but with the digits that tell the ticks of a narrow axis apart."""
    for suffix, scale in (("M", 1e6), ("k", 1e3)):
        if scale <= abs(tick) < 1e9:
            return f"{tick / scale:.6g}{suffix}"
    return f"{tick:.6g}".replace("e-0", "e-")


def _label(place: float, text: str) -> Html:
    anchor = "start" if place < 0.04 else "end" if place > 0.96 else "middle"
    mark = tag("line", x1=_across(place), x2=_across(place), y1=_BASE, y2=_BASE + 4, class_="base")
    return join(mark, tag("text", text, x=_across(place), y=_HEIGHT - 4, text_anchor=anchor))
