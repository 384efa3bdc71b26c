"""Find an input's files, choose a split of them, and mark those that describe the data rather than hold it."""

from dataclasses import replace
from itertools import compress, islice

from riffle.errors import DataError, RefusedError
from riffle.formats.bad_input import ReadFailedError, unreadable
from riffle.formats.columns.names import loose_name
from riffle.formats.crawl.main_text import extractor_version
from riffle.formats.files.discovery import Input, InputFile, find_input, named_format
from riffle.formats.files.identify import identify
from riffle.formats.files.layouts import require_pages_once
from riffle.formats.files.listings import found_once
from riffle.formats.files.options import STRICT, Reading
from riffle.formats.files.pieces import Piece
from riffle.formats.files.splits import TRAIN, find_splits, would_leak
from riffle.formats.reader import PieceReader, peek_all
from riffle.storage.fetching import each, prefetch
from riffle.storage.places import Named, place

_LARGEST_STRAY_BYTES = 16 << 20
_FILES_COMPARED = 8
# With more files of one object than this, those are the data.
_MOST_SUSPECTS = 2000


def open_input(source: Named, reading: Reading = STRICT, *, allow_empty: bool = False, is_merged: bool = True) -> Input:
    """If its rows are merged, a folder must not hold both a training split and one that is held out."""

    def search() -> Input:
        found = _of_one_split(find_input(source, reading, allow_empty=allow_empty), is_merged)
        require_pages_once((file.name for file in found.files if file.size), found.root)
        return _with_strays_marked(_with_extractor(found) if reading.extract else found)

    return found_once([str(place(source)), allow_empty, is_merged], reading, search)


def _with_extractor(found: Input) -> Input:
    """Refuses HTML that nothing installed can take the text from."""
    is_html = each(found.root, _holds_html, found.files)
    if not (names := {file.name for file in compress(found.files, is_html)}):
        return found
    version = extractor_version()
    return replace(found, files=[replace(f, extractor=version) if f.name in names else f for f in found.files])


def _holds_html(file: InputFile) -> bool:
    try:
        return named_format(file.name) in ("warc", None) and not file.may_be_text and identify(file).layout == "warc"
    except OSError as error:
        raise unreadable(file.path, error) from error


def _of_one_split(found: Input, is_merged: bool) -> Input:
    wanted, splits = found.reading.split, find_splits(file.name for file in found.files)
    named = ", ".join(f"{split} ({names[0]}{', ...' * (len(names) > 1)})" for split, names in splits.items())
    has_chosen = found.pattern != ("**",) or found.reading.include
    if wanted is None and is_merged and not has_chosen and would_leak(splits):
        raise RefusedError(f"{found.root} has the splits {named}. Choose one with --split, or pass --split all.")
    if wanted in (None, "all") or (wanted == TRAIN and not splits):
        return found
    if wanted not in splits:
        raise RefusedError(f"{found.root} has no split {wanted!r}{', only ' * bool(splits)}{named}. Mend --split.")
    if others := {file.name for file in found.files}.difference(*splits.values()):
        raise RefusedError(
            f"Cannot tell the split of {found.root / min(others)}. Leave it out with --exclude, or choose the files "
            "with --include in place of --split."
        )
    own = set(splits[wanted])
    return replace(found, files=[file for file in found.files if file.name in own])


def _with_strays_marked(found: Input) -> Input:
    """A stray is a JSON file of one object, most of whose keys the other files lack. --include turns this off."""
    named = [f for f in found.files if named_format(f.name) in ("json", None) and f.size <= _LARGEST_STRAY_BYTES]
    if found.reading.include or not 0 < len(named) <= _MOST_SUSPECTS or len(found.files) == 1:
        return found
    prefetch(file.path for file in named)
    suspects = {file.name: keys for file in named if (keys := _keys_of_only_object(file)) is not None}
    others = [file for file in found.files if file.name not in suspects and file.size]
    compared = islice(peek_all(others[:: len(others) // _FILES_COMPARED + 1], skip_unreadable=True), _FILES_COMPARED)
    known = {loose_name(name) for _, peeked in compared for name in peeked.schema.names} if suspects else set()
    strays = {name for name, keys in suspects.items() if known and _is_unlike(keys, known)}
    return replace(found, files=[replace(file, is_stray=file.name in strays) for file in found.files])


def _is_unlike(keys: set[str], known: set[str]) -> bool:
    shared = keys & known
    return "text" not in shared and 2 * len(shared) <= min(len(keys), len(known))


def _keys_of_only_object(file: InputFile) -> set[str] | None:
    try:
        reader = PieceReader(Piece.whole(file), glance=True)
        batches = [] if reader.is_columnar or reader.has_own_fields else list(islice(reader.lines(1 << 12), 2))
        if sum(map(len, batches)) == 1:
            return set(map(loose_name, reader.peek().schema.names))
    except ReadFailedError:
        raise
    except DataError:  # The unit that reads it will say so.
        pass
    return None
