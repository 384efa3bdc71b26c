"""What a step is. Its fields are its keys in a recipe, and it knows nothing of files."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.engine.executors.base import Executor
from riffle.engine.machine import LIGHT, Needs
from riffle.engine.records import Record
from riffle.engine.sql import Condition, Sql
from riffle.engine.stage import Unit
from riffle.engine.values import Values
from riffle.engine.workspace import Workspace
from riffle.formats.batch import Batch, Column
from riffle.formats.files.discovery import Input, InputFile
from riffle.formats.reader import Peek
from riffle.keys import keys_of
from riffle.storage.atomic import PendingFile
from riffle.storage.places import Place


@dataclass(frozen=True)
class Change:
    """What a row step makes of a batch."""

    columns: Sequence[Column] = ()
    """Each is added, or replaces the one of its name. `text` rewrites the text."""
    reasons: pa.Array | None = None
    """For each row, why it is dropped; null if it stays."""
    details: pa.Array | None = None
    """For each row, the value that broke the rule."""
    dropped_by: pa.Array | None = None
    """For each row, the name of the step that drops it, where several were joined."""
    replaces_all: bool = False
    passed_on: Collection[str] = ("text",)
    """Those of the columns that the table `rows` is not to have."""
    marks: Sequence[Column] = ()
    counts: Mapping[str, int] = field(default_factory=dict)
    """What the step met besides the rows that it drops. The sums go to `Step.review` and `Step.reported`."""

    @classmethod
    def dropping(cls, reasons: Mapping[str, Any], details: Any = None) -> "Change":
        """By reason, a mask of the rows that it drops. The first that holds counts."""
        masks = [np.asarray(mask, np.bool_) for mask in reasons.values()]
        first = np.select(masks, list(range(len(masks))), -1)
        if (first < 0).all():
            return cls()
        names = pa.array(list(reasons)).take(pa.array(first, mask=first < 0))
        return cls(reasons=names, details=None if details is None else pa.array(details, from_pandas=True))


RowFunction = Callable[[Batch], Change | Callable[[], Change]]
"""One that works in the background gives a function that waits for the change."""


@dataclass(frozen=True)
class Context:
    """Of one unit."""

    workspace: Workspace
    values: Values
    rows: range
    """The indices in the whole input of the rows that were read together. A place's `index` counts from its start."""
    exact: bool = False
    """Whether the values that steps make are typed exactly, as `View.exact` has it for those that are read."""


@dataclass(frozen=True)
class Upstream:
    """What a step may know while it is prepared."""

    folder: Path
    """Where the recipe's paths start."""
    steps: Sequence["Step"] = ()
    output: Place | None = None
    joined_fields: Sequence[str] = ()
    """Those that a source makes its texts of. They stay in the rows."""

    def notes(self, key: str) -> dict[str, Any]:
        return {column: note for step in self.steps for column, note in step.notes().get(key, {}).items()}

    def thresholds(self) -> dict[str, Any]:
        """Those that hold for a whole column. Where steps give their own rows different ones, there are none."""
        by_rows: dict[str, dict[object, Any]] = {}
        for step in self.steps:
            for column, cuts in step.notes().get("thresholds", {}).items():
                others = by_rows.get(column, {}) if step.only else {}
                by_rows[column] = others | {step.only and step.only.text: cuts}
        distinct = {column: {tuple(cuts or ()): cuts for cuts in own.values()} for column, own in by_rows.items()}
        return {column: cuts for column, own in distinct.items() if len(own) == 1 for cuts in own.values() if cuts}

    def labels(self) -> dict[str, list[str]]:
        """Steps that share a column each bring their classes."""
        found: dict[str, list[str]] = {}
        for step in self.steps:
            for column, names in step.notes().get("labels", {}).items():
                found[column] = [*names, *(name for name in found.get(column, ()) if name not in names)]
        return found


@dataclass(frozen=True, kw_only=True)
class Step:
    replaces_all: ClassVar[bool] = False
    """The columns that it adds are the only ones afterwards."""
    rewrites_any: ClassVar[bool] = False
    """It may change columns that it does not name in `adds`."""
    reads_any: ClassVar[bool] = False
    """Its verdicts may depend on columns that it does not name in `needs`."""
    drops: ClassVar[bool] = True
    """It can drop rows, so the summary remarks on it if it drops none."""
    redacts: ClassVar[bool] = False
    """What it removes must not be stored anywhere, so it is also given the excerpts and URLs of the table `rows`."""

    name: str = ""
    only: Condition | None = None

    def prepared(self, upstream: Upstream) -> "Step":
        """Before any work: find its models, and raise RefusedError for what cannot work."""
        return self

    def informed(self, peeks: Sequence[tuple[InputFile, Peek]]) -> "Step":
        """With what it takes from the notes in the input's footers."""
        return self

    @property
    def adds(self) -> dict[str, pa.DataType]:
        """Null for a type that is not known beforehand."""
        return {}

    @property
    def needs(self) -> list[str]:
        """The fields that it reads, besides those in its SQL."""
        return ["text"]

    def expressions(self) -> Iterator[tuple[str, Sql]]:
        """Each with its key."""
        for key in keys_of(self):
            value = getattr(self, key.name)
            values = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
            yield from ((key.name, one) for one in values if isinstance(one, Sql))

    @property
    def identities(self) -> list[str]:
        """Those under which it stores values."""
        return []

    def describe(self) -> dict[str, Any]:
        """All that affects its results, as JSON."""
        return {key.name: described(getattr(self, key.name)) for key in keys_of(self) if key.name != "name"}

    def notes(self) -> dict[str, dict[str, Any]]:
        """For footers: the `thresholds` and `labels` of its columns."""
        return {}

    def warm_up(self) -> None:
        """Load code and models before workers are forked."""

    def redacted(self, texts: pa.Array) -> pa.Array:
        raise NotImplementedError

    def review(self, counts: Mapping[str, Counter[str]], is_whole: bool) -> None:
        """Raise RefusedError if its counts, by source, show that it does not suit the rows.

        It is asked after each unit about that unit, and after its pass about the whole input.
        """

    def reported(self, counts: Counter[str]) -> dict[str, Any]:
        """More keys for its entry in the summary. Those under `notes` are sentences to print."""
        return {}


@dataclass(frozen=True, kw_only=True)
class RowStep(Step):
    keeps: ClassVar[bool] = False
    """It has a `keeper`, which stores something of each row that reaches the output."""

    def load(self, context: Context) -> RowFunction:
        raise NotImplementedError

    def joined(self, following: "RowStep") -> "RowStep | None":
        """One step that does the work of both faster, if there is one."""
        return None

    def keeper(self, workspace: Workspace, name: str) -> "Keeper":
        """`name` is that of no other keeper."""
        raise NotImplementedError

    @property
    def unit_bytes(self) -> float | None:
        """If it is slow: the text that it gets through in about a minute."""
        return None

    @property
    def worker_needs(self) -> Needs:
        return LIGHT


class Keeper:
    def add(self, batch: Batch, files: pa.Array, rows: NDArray[np.int64]) -> None:
        """With the address of each row."""
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Origin:
    """Where rows that were read together lie in the whole input."""

    first_row: int
    first_file: int
    first_record: int
    """In its file, of a piece that does not start there."""


@dataclass(frozen=True)
class Noted:
    """The small columns that a pass left for a corpus step, in the order of the input."""

    spills: Path
    files: list[tuple[str, Origin]]
    rows: int
    input_names: list[str]
    rows_read: int
    """Of the whole input."""
    scales: dict[str, float]
    """By source: how many times as large it is as what was read of it."""
    consulted: list[Record]
    prefix: str
    """For the names of spills. It stands for all of the above, and for the step."""


class Noter:
    """Writes the small columns of one unit."""

    def add(self, batch: Batch) -> None:
        raise NotImplementedError

    def finish(self) -> int:
        """The rows that it noted."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class CorpusStep(Step):
    """It must see all rows before it can judge one."""

    is_led: ClassVar[bool] = False
    """Its one unit runs in the leader, and hands tasks to the executor."""

    @property
    def row_work(self) -> RowStep | None:
        """What the pass before it is to do last."""
        return None

    @property
    def consults(self) -> bool:
        """Whether it has `consulted`."""
        return False

    @property
    def phases_around(self) -> tuple[list[str], list[str]]:
        """The names of those that run before its own units, and after."""
        return [], []

    def consulted(self, output: Place) -> tuple[Input, list[Unit]]:
        """Files besides the sources, and the units that read them before its own run."""
        raise NotImplementedError

    def units_around(self, phase: str, noted: Noted) -> list[Unit]:
        raise NotImplementedError

    def for_workers(self) -> "CorpusStep":
        """Without what only the leader needs, as it is sent with each unit of a pass."""
        return self

    def noter(self, file: PendingFile) -> Noter:
        raise NotImplementedError

    def units(self, noted: Noted, executor: Executor) -> list[Unit]:
        raise NotImplementedError

    def verdicts(self, noted: Noted, records: list[Record]) -> RowStep:
        """The step that carries out what those units found."""
        raise NotImplementedError


def described(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(described, value))
    return value.text if isinstance(value, Sql) else value


def chosen_rows(step: Step, batch: Batch) -> NDArray[np.int64] | None:
    """Those that the step's `only` names, or None for all."""
    mask = None if step.only is None else step.only.verdicts(batch).fill_null(False).to_numpy(zero_copy_only=False)
    return None if mask is None or mask.all() else np.flatnonzero(mask)
