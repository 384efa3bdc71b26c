"""The settings of all the stages of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from riffle.annotators.profile import built_in_thresholds
from riffle.annotators.quality import ALL_CATEGORIES
from riffle.annotators.thresholds import Thresholds
from riffle.commands.annotate import AnnotateSettings
from riffle.commands.bucket import BUCKET_PHASES, Selection, choose_scores, column_clash
from riffle.commands.calibrate import CALIBRATE_PHASES, scores_to_calibrate
from riffle.commands.dedup import DEDUP_PHASES, DedupSettings
from riffle.commands.shuffle.stage import SHUFFLE_PHASES
from riffle.commands.tokenize import TOKENIZE_PHASES
from riffle.engine.call import QueuedPhase
from riffle.errors import RefusedError
from riffle.formats.columns.fields import list_names
from riffle.formats.columns.names import holders, spellings
from riffle.steps.shuffle.settings import ShuffleSettings
from riffle.steps.tokenize.settings import TokenizeSettings
from riffle.storage.places import Place


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    dedup: DedupSettings | None
    annotate: AnnotateSettings
    calibrate: str | None
    """The weight."""
    scores: str | Sequence[str] | None
    thresholds: dict[str, Thresholds]
    thresholds_file: Place | None
    selection: Selection
    shuffle: ShuffleSettings
    tokenize: TokenizeSettings | None

    def __post_init__(self) -> None:
        self.shuffle.require_sources(ALL_CATEGORIES, "the categories")
        text = self.shuffle.text_field
        if (self.tokenize or self.shuffle.holdout) and not isinstance(self.selection, str):
            kept = any(spellings(column, self.selection) for column in holders(text))
            if not kept:
                raise RefusedError(f"--holdout and --tokenize need the text. Add {text} to --columns.")

    def phases(self) -> list[QueuedPhase]:
        return [
            *(DEDUP_PHASES if self.dedup else ()),
            *self.annotate.phases(),
            *(CALIBRATE_PHASES if self.calibrate else ()),
            *BUCKET_PHASES,
            *SHUFFLE_PHASES,
            *(TOKENIZE_PHASES if self.tokenize else ()),
        ]

    def describe(self) -> dict[str, Any]:
        """What the plans of `dedup` and `annotate` do not guard."""
        return {
            "--dedup": bool(self.dedup),
            **({"--calibrate": {"--weight": self.calibrate}} if self.calibrate else {}),
            **({"--scores": self.scores} if self.scores else {}),
            "--thresholds": self.thresholds,
            "--columns": self.selection,
            **self.shuffle.describe(),
            **({"--tokenize": self.tokenize.describe()} if self.tokenize else {}),
        }

    def check_columns(self, peeked: dict[Place, list[str]]) -> None:
        """Refuse now what a later stage would refuse after hours of annotation."""
        added, given = self.annotate.columns, self.thresholds
        present = dict.fromkeys([*(name for names in peeked.values() for name in names), *added])
        present |= {score: None for score in given if score.partition(".")[0] in present}
        known = [*built_in_thresholds(), *self.annotate.notes()["thresholds"], *given]
        calibrated = scores_to_calibrate(self.scores, present, known, added) if self.calibrate else []
        if unknown := [name for name in calibrated if name not in present and name.partition(".")[0] not in present]:
            raise RefusedError(f"--scores names {unknown[0]!r}, but the columns are {list_names(list(present))}.")
        scores = choose_scores(dict.fromkeys(calibrated or known), given, [*present, *calibrated])
        for path, names in peeked.items():
            if problem := column_clash([*names, *added], scores, self.selection):
                raise RefusedError(f"{path}: {problem}.")
        text = self.annotate.text_field
        if self.selection == "training" and not spellings("text", [text, *present]):
            raise RefusedError(f"--columns training keeps the field 'text', not {text!r}. Name the columns to keep.")
        weight = self.calibrate or "rows"
        if weight != "rows" and weight not in present and weight.partition(".")[0] not in present:
            raise RefusedError(f"--weight names {weight!r}, but the columns are {list_names(list(present))}.")
