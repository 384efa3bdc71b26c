"""The counts of a finished build, its funnel by source, and the steps that deserve a look."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from riffle.engine.records import Record
from riffle.engine.stage import Records
from riffle.engine.steps import Step
from riffle.engine.summary import count_repairs, count_rows
from riffle.errors import RiffleError
from riffle.formats.columns.fields import list_names
from riffle.recipe.card import sql_type
from riffle.recipe.file import Recipe
from riffle.recipe.passes import Pass, summed
from riffle.recipe.shards import DATA, TOKEN_FOLDERS, Shards
from riffle.steps.annotate import count_unscored
from riffle.steps.keep import Top
from riffle.steps.mix import OUTPUT
from riffle.steps.tokenize.listing import describe_tokens, published
from riffle.steps.tokenize.settings import TokenizeSettings
from riffle.storage.places import Place

# Ordinary filters keep a twentieth of a crawl, so nearly everything is much more than that.
_NEARLY_NOTHING = 0.01
# To lose all of fewer rows may be chance.
_FEWEST_TO_JUDGE = 20

_Funnel = dict[str, Any]
"""The `rows` and `bytes` that were read, and under `steps` those that each left."""


def summarize(recipe: Recipe, passes: list[Pass], records: Records, shards: Shards, output: Place) -> dict[str, Any]:
    """`output` is absolute."""
    read, mix = records[passes[0].name], recipe.output.mix
    counts = count_rows(read, records["gather"])
    sound = counts["rows_in"] - counts["rows_rejected"]
    names = [step.name for step in recipe.steps] + [OUTPUT] * bool(mix)
    made = [record for own in passes for record in records[own.name]]
    steps = _steps(names, sound, made)
    for step in recipe.steps:
        steps[step.name] |= step.reported(summed("counts", step.name, made))
    dropped = sum(step["rows_in"] - step["rows_out"] for step in steps.values())
    held = sum(file.rows for record in records["gather"] for file in record.written if file.aside)
    repeated = sum(own["rows_out"] - own["rows"] for own in shards.groups.values())
    if sound - dropped + repeated != counts["rows_out"] + held:
        raise RiffleError(f"The steps kept {sound - dropped:,} rows, but others were written. Use a new output folder.")
    counts |= {"rows_repeated": repeated, "rows_dropped": dropped, "rows_held_out": held, "steps": steps}
    counts["funnel"] = funnels(recipe, names, read, made)
    counts["groups"] = _groups(recipe, shards, records[passes[-2].name_after][0].result["passes"] if mix else {})
    counts["columns"] = {name: sql_type(own.seen.type) for name, own in shards.columns.items()}
    counts["fields_mixed"] = [name for name, own in shards.columns.items() if own.is_mixed]
    counts["fields_retyped"] = [name for name, own in shards.columns.items() if own.is_retyped(recipe.output.format)]
    counts["repairs"] = count_repairs([*read, *records["gather"]])
    counts |= count_unscored(made)
    if recipe.output.tokenizing:
        counts |= _token_files(records, recipe.output.tokenizing, output)
    elif mix and mix.shares:
        counts["tokens"] = sum(own["tokens"] for own in shards.groups.values())
    return counts | ({"device": recipe.device.kind, "dtype": recipe.device.dtype} if recipe.device else {})


def _steps(names: list[str], rows: int, records: list[Record]) -> dict[str, dict[str, Any]]:
    steps = {}
    for name in names:
        drops = summed("drops", name, records)
        dropped = dict(sorted(drops.items(), key=lambda pair: (-pair[1], pair[0])))
        steps[name] = {"rows_in": rows, "rows_out": (rows := rows - drops.total()), "dropped": dropped}
    return steps


def _groups(recipe: Recipe, shards: Shards, passes: dict[str, float]) -> dict[str, dict[str, Any]]:
    """In the order in which the recipe names them."""
    shares, met = recipe.output.mix.shares if recipe.output.mix else {}, {*shards.groups, *passes}
    groups: dict[str, dict[str, Any]] = {}
    for name in (name for name in (*shares, *recipe.sources, *sorted(met)) if name in met):
        own = shards.groups.get(name, Counter())
        groups[name] = {key: own[key] for key in ("rows_out", "rows_held_out")}
        groups[name] |= {"passes": round(passes[name], 6)} if passes else {}
        groups[name] |= {"tokens": own["tokens"], "share": float(shares[name])} if shares else {}
    return groups


def _token_files(records: Records, settings: TokenizeSettings, output: Place) -> dict[str, Any]:
    made, folder = published(records, settings), f"{TOKEN_FOLDERS[DATA]}/"
    described = describe_tokens([own for own in made if own.result["prefix"].startswith(folder)], settings, output)
    files = [file for record in made for file in record.written if file.name.startswith(folder)]
    return described | {
        "data_path": described["data_path"] and folder + described["data_path"],
        "tokens_held_out": sum(own.result["tokens"] for own in made) - described["tokens"],
        "files_of_tokens": len(files),
        "bytes_of_tokens": sum(file.size for file in files),
    }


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
