"""`riffle init`: from an input to a recipe file and a summary."""

import os
import re
import shlex
import textwrap
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from riffle.engine.options import Options
from riffle.engine.summary import Summary, describe_input
from riffle.errors import RefusedError, explaining_os_errors
from riffle.escaping import printable
from riffle.formats.columns.fields import list_names
from riffle.formats.files.discovery import Input
from riffle.formats.files.options import ReadingKeywords
from riffle.keys import toml_pair
from riffle.recipe.init.kinds import CHATS, CODE, LONG, PAGES, RECORDS, SHORT, Group, groups_of
from riffle.recipe.init.paths import cover, held_out, is_plain_text, keys_reaching, open_with_text
from riffle.recipe.init.sample import FileSample, take_samples
from riffle.recipe.init.steps import RecipeTable, StepChooser, languages_of, listed_shares
from riffle.storage.places import name_from, on_disk

_LARGE_INPUT_BYTES = 1 << 30
_NAMES = {PAGES: "web", CODE: "code", CHATS: "chats", SHORT: "short", LONG: "long", RECORDS: "records"}
_WHY_NOT_CLEANED = {
    CODE: "Rules for web pages would drop it, and `mask` would alter it.",
    RECORDS: "A row may differ from another in a field that is not in its text, so none is dropped as a copy.",
    SHORT: "Rules for web pages would drop them.",
    LONG: "Rules for web pages would drop them.",
}
_BLOCK = ("To drop listed domains, put this step first:", "[[step]]", 'kind = "block"', 'domains = "blocked.txt"')
_DECONTAMINATE = ("To drop what quotes a benchmark:", "[[step]]", 'kind = "decontaminate"', 'against = ["benchmarks/"]')
_TOKEN_FILES = ("For token files:", "[output]", 'tokenizer = "openai-community/gpt2"', 'token_files = "megatron"')
_WIDTH = 120


@explaining_os_errors()
def init(
    input: str | os.PathLike[str],
    recipe: str | os.PathLike[str] = "recipe.toml",
    *,
    text_field: str | None = None,
    **reading: Unpack[ReadingKeywords],
) -> Summary:
    """Write a commented recipe that suits a sample of `input`. It replaces no file.

    The text's field is looked for unless `text_field` names it. The reading options become keys of the sources.
    """
    started, target = time.monotonic(), on_disk(recipe, "A recipe")
    if os.path.lexists(target):
        raise _exists(target)
    defaults = dict(Options().reads())
    given = {key: value for key, value in Options.checked(**reading).reads().items() if value != defaults[key]}
    found, keys = open_with_text(input, given)
    if target.suffix != ".toml" and found.would_read(target):
        raise RefusedError(f"{target} would be taken for part of the input. Give it a name that ends in .toml.")
    held = set() if "include" in given or found.pattern != ("**",) else held_out(found)
    files = [file for file in found.files if file.name not in held]
    samples = take_samples(files, text_field)
    sources = _named(groups_of(files, samples), found)
    notes = list(_left_out(found, held, samples, sources))
    seen = {name: _described(group) for name, group in sources.items()}
    tables = []
    for name, group in sources.items():
        own, warnings = _reading_of(group, keys)
        own = keys_reaching(group.files, found, own, target.parent)
        tables.append(RecipeTable(f"[source.{name}]", own, [_introduction(group, seen[name]), *warnings]))
        notes += (f"{name}: {warning}" for warning in warnings)
    chooser = StepChooser(sources)
    steps = list(chooser.steps())
    rows = sum(len(sample.texts) for sample in samples)
    opening = f"Written by `riffle init`, from {rows:,} rows in {len(samples):,} of {len(found.files):,} files."
    said = [comment for table in (*tables, *steps) for comment in table.comments]
    unsaid = [note for note in (*notes, *chooser.notes) if not any(map(note.endswith, said))]
    further = [_BLOCK] * any(sample.has_urls for sample in samples) + [_DECONTAMINATE, _TOKEN_FILES]
    _create(
        target,
        as_toml(
            [
                RecipeTable("", {}, [opening, *unsaid]),
                *tables,
                *steps,
                *(RecipeTable("", {}, [*own]) for own in further),
            ]
        ),
    )
    return Summary(
        stage="init",
        recipe=str(target),
        **describe_input(found),
        files_sampled=len(samples),
        rows_sampled=rows,
        sources=seen,
        steps=[step.keys.get("name") or step.keys.get("column") or step.keys["kind"] for step in steps],
        notes=[*notes, *chooser.notes],
        next=list(_next_commands(target, found)),
        seconds=round(time.monotonic() - started, 3),
    )


def _exists(target: Path) -> RefusedError:
    return RefusedError(f"{target} exists, and is not replaced. Remove it, or name another: riffle init INPUT new.toml")


def _create(target: Path, content: bytes) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(target, "xb") as file:
            file.write(content)
    except OSError as error:
        raise RefusedError(f"Cannot create {target} ({error.strerror}). Name another place for the recipe.") from error


def _named(groups: Sequence[Group], found: Input) -> dict[str, Group]:
    """After its one folder or file, else its kind; in letters that need no quoting in TOML, SQL or a path."""
    sources: dict[str, Group] = {}
    for group in groups:
        names = {file.name for file in group.files}
        places = cover(names, {file.name for file in found.files} - names) if len(groups) > 1 else []
        own = re.sub(r"[^a-z0-9]+", "_", Path(places[0]).name.partition(".")[0].lower()) if len(places) == 1 else ""
        stem = own[:40].strip("_") or _NAMES[group.kind]
        sources[next(name for n in count(1) if (name := f"{stem}_{n}" if n > 1 else stem) not in sources)] = group
    return sources


def _left_out(
    found: Input, held: set[str], samples: Sequence[FileSample], sources: Mapping[str, Group]
) -> Iterator[str]:
    """Refuses an input of which most gives no text."""
    read = {file.name: file.size for group in sources.values() for file in group.files}
    lost = {file.name: file.size for file in found.files if file.name not in read and file.name not in held}
    failed = max((sample for sample in samples if sample.problem), key=lambda sample: sample.file.size, default=None)
    if not read or sum(lost.values()) > sum(read.values()):
        raise RefusedError((failed and failed.problem) or f"{found.root} has no rows. Give an input with documents.")
    if held:
        yield f"Left out as test or validation data: {list_names(sorted(held), 3)}. To read them too, pass --split all."
    if failed:
        yield f"Left out, since no text was found there: {list_names(sorted(lost), 3)}. {failed.problem}"


def _described(group: Group) -> dict[str, Any]:
    languages = {} if group.kind == CODE else languages_of([group])
    return {
        "kind": group.kind,
        "text_field": group.text_field,
        "files": len(group.files),
        "bytes": sum(file.size for file in group.files),
        "languages": {code: round(language.share, 4) for code, language in languages.items()},
    }


def _introduction(group: Group, seen: Mapping[str, Any]) -> str:
    languages = f": {listed_shares(seen['languages'])}" if seen["languages"] else ""
    return f"{group.kind.capitalize()}{languages}. {_WHY_NOT_CLEANED.get(group.kind, '')}"


def _reading_of(group: Group, keys: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A source's keys but for its files, and what the user should know of them."""
    own, warnings = ({} if group.text_field == "text" else {"text_field": group.text_field}) | dict(keys), []
    if bad := next((sample.bad_record for sample in group.samples if sample.bad_record), None):
        own["on_error"] = "skip"
        warnings.append(f"Bad records are set aside in _rejected/, such as {bad}")
    if others := list(dict.fromkeys(name for sample in group.samples for name in sample.other_texts)):
        warnings.append(
            f"{group.text_field!r} is taken for the text, but there is more in {list_names(others)}, so no step judges "
            "these rows. A list in `text_field` joins fields."
        )
    if "lines" not in keys and any(map(is_plain_text, group.files)):
        warnings.append("Each file of plain text is one row. For a row from each line, add `lines = true`.")
    return own, warnings


def _next_commands(target: Path, found: Input) -> Iterator[str]:
    # A build refuses an output within its input.
    above = name_from(Path(), found.root.resolve().parent) if found.would_search(Path("out")) else ""
    recipe = shlex.quote(os.path.join(".", target) if str(target).startswith("-") else str(target))
    if sum(file.size for file in found.files) > _LARGE_INPUT_BYTES:
        yield f"riffle build {recipe} {shlex.quote(os.path.join(above, 'try/'))} --sample 100MB"
    yield f"riffle build {recipe} {shlex.quote(os.path.join(above, 'out/'))}"


def as_toml(tables: Iterable[RecipeTable]) -> bytes:
    """A table without a title is only its comments."""
    text = "\n".join("".join(f"{line}\n" for line in _lines(table)) for table in tables)
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        line = text.split("\n")[text.count("\n", 0, error.start)]
        raise RefusedError(f"A recipe cannot hold a name that is not UTF-8, as in {line!a}. Rename it.") from None


def _lines(table: RecipeTable) -> Iterator[str]:
    for comment in table.comments:
        yield from (f"# {line}" for line in textwrap.wrap(printable(comment), _WIDTH - 2, break_on_hyphens=False))
    if table.title:
        yield table.title
    yield from (toml_pair(key, value) for key, value in table.keys.items())
