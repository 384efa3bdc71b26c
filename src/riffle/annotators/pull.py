"""`riffle models`: download a profile's models, pin them, and show what is at hand."""

import os
from pathlib import Path
from typing import Any

from riffle.annotators.entries import ModelEntry
from riffle.annotators.models.lock import (
    LOCK_VARIABLE,
    Pin,
    anchored,
    read_lock,
    selected_lock,
    selected_pins,
    write_lock,
)
from riffle.annotators.models.source import ModelSource
from riffle.annotators.profile import read_profile
from riffle.errors import RefusedError

_Name = str | os.PathLike[str]


def pull(
    *, profile: _Name = "full", tokenizer: _Name | None = None, lock_output: _Name | None = None, update: bool = False
) -> dict[str, Any]:
    """Fetch what the profile needs. A revision that is pinned already stays, unless `update` is set."""
    selected = selected_lock()
    target = Path(lock_output or selected or "models.lock.json")
    stored = read_lock(target) if target.exists() else {}
    earlier = selected_pins() if selected and selected.absolute() != target.absolute() else {}
    earlier |= {model: anchored(pin, target) for model, pin in stored.items()}
    pins, models, failures = dict(stored), [], []
    for entry, folder in _model_entries(profile, tokenizer):
        pin = earlier.get(entry.model)
        try:
            source = ModelSource(
                entry.model, folder, None if update and pin and not pin.path else pin, "for the latest"
            )
            entry.fetch(source)
        except RefusedError as error:  # The others are still worth having, and their problems worth knowing.
            failures.append(str(error))
            continue
        if source.local is None:
            filename = source.fetched[0].as_posix().partition(f"/{source.revision}/")[2]
            pins[entry.model] = Pin(
                source.revision, entry.lock_kind, filename if entry.lock_kind == "fasttext" else None
            )
        elif pin:
            pins.setdefault(entry.model, pin)
        models.append(_describe(entry, source, is_pinned=entry.model in pins))
    if failures:
        raise RefusedError("\n".join([*failures, f"{target} was not written."]))
    if pins != stored or not target.exists():
        write_lock(target, pins)
    return {"stage": "models pull", "lock_file": str(target.absolute()), "variable": LOCK_VARIABLE, "models": models}


def list_models(*, profile: _Name = "full", tokenizer: _Name | None = None) -> dict[str, Any]:
    """Makes no request."""
    pins, models = selected_pins(), []
    for entry, folder in _model_entries(profile, tokenizer):
        source = ModelSource(entry.model, folder, pins.get(entry.model), "never")
        try:
            entry.fetch(source)
        except RefusedError:
            source.fetched.clear()
        models.append(_describe(entry, source, is_pinned=entry.model in pins))
    lock = selected_lock()
    return {"stage": "models list", "lock_file": lock and str(lock), "variable": LOCK_VARIABLE, "models": models}


def _model_entries(profile: _Name, tokenizer: _Name | None) -> list[tuple[ModelEntry, Path]]:
    return [(entry, folder) for entry, folder in read_profile(profile, tokenizer) if isinstance(entry, ModelEntry)]


def _describe(entry: ModelEntry, source: ModelSource, *, is_pinned: bool) -> dict[str, Any]:
    return {
        "model": entry.model,
        "column": entry.column,
        "kind": entry.lock_kind,
        "revision": source.revision,
        "pinned": is_pinned,
        "path": source.local and str(source.local),
        "present": bool(source.fetched),
        "bytes": sum(path.stat().st_size for path in source.fetched),
    }
