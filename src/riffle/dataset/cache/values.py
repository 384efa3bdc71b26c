"""A process's use of an entry. No fault of the cache is raised: it becomes a miss and a warning."""

import contextlib
import os
import threading
import time
import weakref
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from pathlib import Path

from riffle.dataset.cache.entry import CacheEntry
from riffle.dataset.cache.files import most_open
from riffle.dataset.cache.log import Conditions, Log, LogWriter, StoredSegment
from riffle.dataset.cache.store import GONE, FrameStore
from riffle.functions.frozen import Frozen
from riffle.storage.claims import Claim
from riffle.storage.identity import hash_value

# Looking for other processes' rows takes at most this share of the time.
_REFRESH_SHARE = 0.02
_REFRESH_SECONDS = (0.02, 30.0)
# About two seconds' work.
_MOST_MERGED_BYTES, _MOST_MERGED_ROWS = 512 << 20, 200_000
_MOST_CHANGES_NOTED = 10


@dataclass(frozen=True)
class Segment:
    """Consecutive rows that are known by their content, such as those of one file."""

    identity: str
    rows: int
    title: str

    @property
    def key(self) -> int:
        return int(hash_value([self.identity, self.rows])[:16], 16) | 1


class _Session:
    """One store and one log for all the datasets of this process that use an entry, however many sources they have."""

    def __init__(self, entry: CacheEntry) -> None:
        self.entry, self.store = entry, FrameStore(entry.folder)
        self.next_refresh = 0.0
        self.changed_reads: list[str] = []
        """Those that kept out the newest log that was refused."""
        self.after_fork()
        _all_sessions.add(self)

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        self._writer: LogWriter | None = None
        self._may_write = True

    def refresh(self, holds: Callable[[Conditions], bool]) -> None:
        started = time.monotonic()
        self.store.refresh(holds)
        if self._writer and self._writer.path.name not in self.store.logs:
            self._writer = None
        with contextlib.suppress(OSError):
            self._merge_logs()
        now, (shortest, longest) = time.monotonic(), _REFRESH_SECONDS
        self.next_refresh = now + min(max((now - started) / _REFRESH_SHARE, shortest), longest)

    def _merge_logs(self) -> None:
        """Take over the rows of closed logs, once there are more logs than can stay open."""
        if len(self.store.logs) <= most_open() // 2 or not self._may_write:
            return
        logs = [log for log in self.store.logs.values() if not log.is_refused and log.is_closed()]
        logs.sort(key=lambda log: log.records_seen)
        chosen, size, rows = list[Log](), 0, 0
        for log in logs:
            size, rows = size + log.data.path.stat().st_size, rows + log.records_seen
            if size > _MOST_MERGED_BYTES or rows > _MOST_MERGED_ROWS:
                break
            chosen.append(log)
        if len(chosen) > most_open() // 8 and (claim := Claim(self.entry.folder, "merging")).poll() == "ours":
            with claim:
                merged, known = FrameStore(self.entry.folder), self.store.conditions.items()
                merged.refresh(lambda found: found.items() <= known, [log.index.path.name for log in chosen])
                for span, frames in merged.frames():
                    spans = self.store.spans_for([(span.key, span.rows)]) * len(frames)
                    if not self.put(spans, list(frames), list(frames.values())):
                        return
                for log in chosen:
                    log.delete()

    def put(self, spans: Sequence[StoredSegment], rows: Sequence[int], frames: Sequence[bytes]) -> bool:
        if not self._may_write:
            return False
        try:
            if self._writer is None:
                self.entry.note_use()
                self.entry.folder.mkdir(parents=True, exist_ok=True)
                self._writer = LogWriter(self.entry.folder)
            writer, self._writer = self._writer, None  # A log that is interrupted midway is not used again.
            records = writer.append(self.store.conditions, spans, rows, frames)
            self.store.note_appended(self.store.log_number(writer.path.name), records, spans, rows)
            self._writer = writer
        except OSError as error:
            if error.errno not in GONE:
                self._may_write = False
                self.entry.warn_unwritable(error)
        return self._writer is not None


_sessions: weakref.WeakValueDictionary[Path, _Session] = weakref.WeakValueDictionary()
_all_sessions: weakref.WeakSet[_Session] = weakref.WeakSet()


def _after_fork() -> None:
    for session in _all_sessions:
        session.after_fork()


os.register_at_fork(after_in_child=_after_fork)


class CachedFrames:
    """The frames of some segments, numbered from end to end. `functions` are all that they went through.

    A frame is served only if each file and variable that those had read when it was stored is the same here.
    """

    def __init__(self, entry: CacheEntry, segments: Sequence[Segment], functions: Sequence[Frozen]) -> None:
        self.entry, self.segments, self._functions = entry, segments, functions
        self._starts = list(accumulate((segment.rows for segment in segments), initial=0))
        self._has_noted_changes = False
        self._join(_sessions.get(entry.folder) if os.path.isdir(entry.folder) else None)
        entry.note_use()

    def _join(self, session: _Session | None) -> None:
        if session is None:
            session = _sessions[self.entry.folder] = _Session(self.entry)
        with session.lock:
            self._spans = session.store.spans_for([(segment.key, segment.rows) for segment in self.segments])
        self._session, self._conditions_adopted, self._reads_shared = session, 0, [0] * len(self._functions)

    def _failing(self, conditions: Conditions) -> list[str]:
        functions = self._functions
        return [
            f"{kind} {name}".strip()
            for (number, kind, name), state in conditions.items()
            if number >= len(functions) or not functions[number].reads.agrees((kind, name), state)
        ]

    def _holds(self, conditions: Conditions) -> bool:
        if failing := self._failing(conditions):
            self._session.changed_reads = failing
        return not failing

    def _adopt_conditions(self) -> bool:
        """What is made from the frames depends on them too. False if this had to leave another dataset's session."""
        session = self._session
        if len(session.store.conditions) == self._conditions_adopted:
            return True
        with session.lock:
            new = dict(islice(session.store.conditions.items(), self._conditions_adopted, None))
            if self._failing(new):
                self._join(None)
                return False
            for (number, kind, name), state in new.items():
                self._functions[number].reads.seen[kind, name] = state
            self._conditions_adopted += len(new)
        return True

    def _locate(self, indices: Sequence[int]) -> tuple[list[StoredSegment], Sequence[int]]:
        spans, starts = self._spans, self._starts
        if len(spans) == 1:
            return spans * len(indices), indices
        numbers = [bisect_right(starts, index) - 1 for index in indices]
        return [spans[n] for n in numbers], [index - starts[n] for index, n in zip(indices, numbers, strict=True)]

    def get(self, indices: Sequence[int]) -> list[bytes | None]:
        session = self._session
        store, (spans, rows) = session.store, self._locate(indices)
        frames = store.get(spans, rows)
        if None in frames and (store.has_lost_files or time.monotonic() >= session.next_refresh):
            self.refresh()
            frames = store.get(spans, rows)
        if store.is_damaged:
            self.entry.warn_damaged()
        return frames if self._adopt_conditions() and session is self._session else self.get(indices)

    def refresh(self) -> None:
        self._adopt_conditions()
        with self._session.lock:
            self._session.refresh(self._holds)

    def put(self, indices: Sequence[int], frames: Sequence[bytes], *, at_once: bool = False) -> None:
        """Unless `at_once`, it may wait for the next check of the large objects that the functions share."""
        action: Callable[[], None] = partial(self._put, indices, frames)
        for function in self._functions:
            action = partial(function.shared_state.after_check, action, at_once=at_once)
        action()

    def _put(self, indices: Sequence[int], frames: Sequence[bytes]) -> None:
        with (session := self._session).lock:
            if not self._adopt_conditions():
                return self._put(indices, frames)
            for number, function in enumerate(self._functions):
                if len(seen := function.reads.seen) > self._reads_shared[number]:
                    new = list(seen.items())[self._reads_shared[number] :]
                    session.store.conditions |= {(number, *read): state for read, state in new}
                    self._reads_shared[number] += len(new)
            if not self._has_noted_changes:
                self._has_noted_changes = True
                self._note_changes()
            session.put(*self._locate(indices), frames)

    def _note_changes(self) -> None:
        """For `riffle cache why`."""
        store, since = self._session.store, max((f.reads.since for f in self._functions), default=0)
        changes = [f"{read} changed" for read in self._session.changed_reads]
        new = [segment.title for segment, span in zip(self.segments, self._spans, strict=True) if not span.is_stored]
        with contextlib.suppress(OSError):  # In a first launch all is new, whatever other ranks have stored.
            if new and not changes and (store.packs or any(log.is_finished_by(since) for log in store.logs.values())):
                changes = [f"{title} is new or has changed" for title in dict.fromkeys(new)]
        if changes:
            self.entry.note_use(changes[:_MOST_CHANGES_NOTED])


def count_stored(all_values: Sequence[CachedFrames]) -> int:
    """The rows that all processes have stored by now, and that hold here."""
    stores: dict[_Session, FrameStore] = {}
    counted: dict[tuple[Path, int], int] = {}
    for values in all_values:
        if values._session not in stores:
            stores[values._session] = FrameStore(values.entry.folder)
            stores[values._session].refresh(lambda conditions: not values._failing(conditions))  # noqa: B023
        store = stores[values._session]
        for span in store.spans_for([(span.key, span.rows) for span in values._spans]):
            counted[store.folder, span.key] = int(store.present(span).sum())
    return sum(counted.values())
