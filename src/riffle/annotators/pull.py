"""`riffle models`: download a profile's models, pin them, and show what is at hand."""

import os
from pathlib import Path
from typing import Any

from riffle.annotators.base import ModelAnnotator
from riffle.annotators.models.asking import is_offline
from riffle.annotators.models.lock import (
    LOCK_VARIABLE,
    Pin,
    anchored,
    read_lock,
    selected_lock,
    selected_pins,
    write_lock,
)
from riffle.annotators.models.source import ModelSource, NetworkUse
from riffle.annotators.profile import read_profile
from riffle.annotators.tokens.end_of_text import fetch_configs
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
    network: NetworkUse = "if needed" if is_offline() and not update else "for the latest"
    for annotator, folder in _with_models(profile, tokenizer):
        pin = earlier.get(annotator.model)
        try:
            source = ModelSource(annotator.model, folder, None if update and pin and not pin.path else pin, network)
            annotator.fetch(source)
            if annotator.lock_kind == "tokenizer":
                fetch_configs(source)
        except RefusedError as error:  # The others are still worth having, and their problems worth knowing.
            failures.append(str(error))
            continue
        if source.local is None:
            filename = source.fetched[0].as_posix().partition(f"/{source.revision}/")[2]
            pins[annotator.model] = Pin(
                source.revision, annotator.lock_kind, filename if annotator.lock_kind == "fasttext" else None
            )
        elif pin:
            pins.setdefault(annotator.model, pin)
        models.append(_describe(annotator, source, is_pinned=annotator.model in pins))
    if failures:
        raise RefusedError("\n".join([*failures, f"{target} was not written."]))
    if pins != stored or not target.exists():
        write_lock(target, pins)
    return {"stage": "models pull", "lock_file": str(target.absolute()), "variable": LOCK_VARIABLE, "models": models}


def list_models(*, profile: _Name = "full", tokenizer: _Name | None = None) -> dict[str, Any]:
    """Makes no request."""
    pins, models = selected_pins(), []
    for annotator, folder in _with_models(profile, tokenizer):
        source = ModelSource(annotator.model, folder, pins.get(annotator.model), "never")
        try:
            annotator.fetch(source)
        except RefusedError:
            source.fetched.clear()
        models.append(_describe(annotator, source, is_pinned=annotator.model in pins))
    lock = selected_lock()
    return {"stage": "models list", "lock_file": lock and str(lock), "variable": LOCK_VARIABLE, "models": models}


def _with_models(profile: _Name, tokenizer: _Name | None) -> list[tuple[ModelAnnotator, Path]]:
    return [
        (annotator, folder)
        for annotator, folder in read_profile(profile, tokenizer)
        if isinstance(annotator, ModelAnnotator) and annotator.model
    ]


def _describe(annotator: ModelAnnotator, source: ModelSource, *, is_pinned: bool) -> dict[str, Any]:
    return {
        "model": annotator.model,
        "column": annotator.column,
        "kind": annotator.lock_kind,
        "revision": source.revision,
        "pinned": is_pinned,
        "path": source.local and str(source.local),
        "present": bool(source.fetched),
        "bytes": sum(path.stat().st_size for path in source.fetched),
    }
