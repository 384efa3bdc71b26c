"""What riffle's own records say about how an output was made. Nothing in it depends on time or place."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from riffle.inspect.outputs import Part
from riffle.storage.identity import hash_value

_MOST_REJECTS_SHOWN = 5


@dataclass(frozen=True)
class Step:
    """The finished output of one stage."""

    stage: str
    folder: str
    settings: dict[str, Any]
    summary: dict[str, Any]
    checksum: str
    """Of its data files."""

    def count(self, key: str) -> int:
        return self.summary.get(key) or 0


@dataclass(frozen=True)
class History:
    steps: list[Step]
    rejects: list[tuple[str, str, str]]
    """The file, place and reason of the first few rejected rows."""

    @classmethod
    def of(cls, root: Path, parts: Sequence[Part]) -> "History":
        steps = [
            Step(
                part.plan.stage,
                part.folder.relative_to(root).as_posix(),
                part.plan.settings,
                part.manifest.get("summary", {}),
                hash_value([(file["name"], file["checksum"]) for file in part.manifest.get("files", ())]),
            )
            for part in parts
            if part.manifest and part.plan.stage != "run" and part.folder != root / "holdout_tokens"
        ]
        has_rejects = any(step.count("rows_rejected") for step in steps)
        return cls(steps, list(islice(_rejects(root / "_rejected"), _MOST_REJECTS_SHOWN)) if has_rejects else [])

    def by_stage(self) -> dict[str, list[Step]]:
        stages: dict[str, list[Step]] = {}
        for step in self.steps:
            stages.setdefault(step.stage, []).append(step)
        return stages

    def first(self, stage: str) -> Step | None:
        return next((step for step in self.steps if step.stage == stage), None)

    def total(self, key: str, stage: str | None = None) -> int:
        return sum(step.count(key) for step in self.steps if stage in (None, step.stage))

    def counter(self, key: str, stage: str | None = None) -> Counter[str]:
        total: Counter[str] = Counter()
        for step in self.steps:
            total.update(step.summary.get(key) or {} if stage in (None, step.stage) else {})
        return total

    def names(self, key: str) -> list[str]:
        return list(dict.fromkeys(_portable(name) for step in self.steps for name in step.summary.get(key) or ()))


def _rejects(folder: Path) -> Iterator[tuple[str, str, str]]:
    # Its folders are named after the input files.
    for path in filter(Path.is_file, sorted(folder.rglob("*.jsonl"))):
        with open(path, "rb") as lines:
            for line in lines:
                try:
                    row = json.loads(line)
                    yield _portable(row["file"]), str(row["place"]), str(row["reason"])
                except (ValueError, KeyError, TypeError):
                    break  # Users edit these files to mend the rows. The counts come from the manifests.


def _portable(name: str) -> str:
    return os.path.basename(name) if os.path.isabs(name) else name
