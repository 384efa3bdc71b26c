"""The rows and bytes of text that each step leaves, by source, and the steps that deserve a look."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from riffle.engine.records import Record
from riffle.engine.steps import Step
from riffle.formats.columns.fields import list_names
from riffle.recipe.file import Recipe
from riffle.recipe.passes import summed
from riffle.steps.keep import Top

# Ordinary filters keep a twentieth of a crawl, so nearly everything is much more than that.
_NEARLY_NOTHING = 0.01
# To lose all of fewer rows may be chance.
_FEWEST_TO_JUDGE = 20

_Funnel = dict[str, Any]
"""The `rows` and `bytes` that were read, and under `steps` those that each left."""


def funnels(recipe: Recipe, names: list[str], read: list[Record], made: list[Record]) -> dict[str, Any]:
    """`read` are the records of the first pass, and `made` those of all."""
    first, later, rewriters = _by_source(read), _by_source(made), _rewriters(recipe.steps)
    sources = {name: _funnel(names, rewriters, first[name], later[name]) for name in recipe.sources}
    total = _funnel(names, rewriters, read, made)
    return {"total": total, "sources": sources, "remarks": list(_remarks(recipe.steps, total, sources))}


def _by_source(records: list[Record]) -> dict[str, list[Record]]:
    by_source = defaultdict(list)
    for record in records:
        by_source[record.result["source"]].append(record)
    return by_source


def _rewriters(steps: Sequence[Step]) -> dict[str, str]:
    """For each step, the next that rewrites the text. Joined annotators count under the name of the first."""
    return {
        step.name: next((own for own in steps[at:] if "text" in own.adds), step).name for at, step in enumerate(steps)
    }


def _funnel(names: list[str], rewriters: dict[str, str], read: list[Record], made: list[Record]) -> _Funnel:
    rows, size = (sum(record.result[key] for record in read) for key in ("rows", "text_bytes"))
    funnel: _Funnel = {"rows": rows, "bytes": size, "steps": {}}
    grown = Counter[str]()
    for name in names:
        sizes = summed("sizes", name, made)
        grown[rewriters.get(name, name)] += sizes["grown"]
        rows, size = rows - summed("drops", name, made).total(), size - sizes["dropped"] + grown[name]
        funnel["steps"][name] = {"rows": rows, "bytes": size}
    return funnel


def _remarks(steps: Sequence[Step], total: _Funnel, sources: dict[str, _Funnel]) -> Iterator[dict[str, Any]]:
    """To drop nothing is no warning: a clean corpus has no copy, no listed domain and no benchmark's item."""
    whole, by_source = _flows(total), {name: _flows(own) for name, own in sources.items()}
    for step in (step for step in steps if step.drops):
        met, left = whole[step.name]
        is_asked = isinstance(step, Top) and step.top <= 2 * _NEARLY_NOTHING and left
        emptied = [name for name, own in by_source.items() if _is_emptied(*own[step.name])]
        if met and met == left:
            yield {"step": step.name, "text": "dropped nothing.", "is_warning": False}
        elif met and not left:
            yield {"step": step.name, "text": "dropped every row that reached it.", "is_warning": True}
        elif _is_emptied(met, left) and not is_asked:
            text = f"dropped nearly everything: it kept {left:,} of {met:,} rows."
            yield {"step": step.name, "text": text, "is_warning": True}
        elif emptied and not is_asked:
            text = f"dropped all or nearly all rows of {list_names(emptied)}."
            yield {"step": step.name, "text": text, "is_warning": True}


def _flows(funnel: _Funnel) -> dict[str, tuple[int, int]]:
    """By step, the rows that reached it and those that it left."""
    left = [own["rows"] for own in funnel["steps"].values()]
    return dict(zip(funnel["steps"], zip([funnel["rows"], *left], left, strict=False), strict=True))


def _is_emptied(met: int, left: int) -> bool:
    return met >= _FEWEST_TO_JUDGE and left <= _NEARLY_NOTHING * met
