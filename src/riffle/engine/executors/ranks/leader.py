"""A rank as the leader: it posts tasks, collects results, and opens the tasks of lost members again."""

import dataclasses
import pickle
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from riffle.engine.executors.base import Executor, Failures, Result, Work
from riffle.engine.executors.ranks.board import Board, Head
from riffle.engine.executors.ranks.member import Member
from riffle.engine.options import Options
from riffle.engine.progress import Progress
from riffle.errors import DamagedSpillError, DataError
from riffle.storage.claims import Claim, claim_names, claim_timeout

# A worker may have died of its node, not of its task.
_ATTEMPTS = 3
_POLL_SECONDS = 0.02
# A leader of thousands of ranks spends at most this share of its time on the board's folders.
_BUSY_SHARE = 0.2


class Deposed(BaseException):
    """Another rank took over while this one stalled. Not an Exception, so that nothing takes it for a failure."""


class Roll:
    """The leader's view of which members are alive."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._claims: dict[str, Claim] = {}

    def alive(self) -> set[str]:
        """A member that has gone stale is struck off. If it only stalled, it notices, and joins anew."""
        self._claims = {name: self._claims.get(name) or Claim(self._folder, name) for name in claim_names(self._folder)}
        stale = {name for name, claim in self._claims.items() if claim.revoke_if_stale()}
        return self._claims.keys() - stale


class Leader(Executor):
    def __init__(self, options: Options, board: Board, claims: list[Claim], member: Member, roll: Roll) -> None:
        super().__init__(options)
        self._board, self._claims, self._member, self._roll = board, claims, member, roll
        self._round = 0

    def run_here(self, work: Work[Result]) -> Iterator[tuple[int, Result]]:
        for ended in super().run_here(work):
            self._member.count_unit(work.output)
            yield ended

    def _run(self, work: Work[Any], progress: Progress, failures: Failures) -> Iterator[tuple[int, Any]]:
        self._round += 1
        board, head = self._board, Head(self._round, len(work.tasks), work.needs, work.output, work.warm_up)
        self.require_lead()
        board.post(head, [(task.label, pickle.dumps(task.run)) for task in work.tasks])
        left, attempts = set(range(head.tasks)), Counter[int]()
        takers: dict[int, str] = {}
        wait, roll_call = _POLL_SECONDS, 0.0
        while left and failures.may_wait:
            self._member.work(board, head, wait)
            began, again = time.monotonic(), set()
            self.require_lead()
            for index, (kind, value, cause) in board.collect(head.round):
                attempts[index] += 1
                if index not in left:
                    continue
                if kind == "done":
                    left.remove(index)
                    yield index, value
                elif attempts[index] < _ATTEMPTS and not isinstance(value, DataError | DamagedSpillError):
                    again.add(index)
                else:
                    left.remove(index)
                    value.__cause__ = cause
                    failures.add(index, value)
            wait = min(max(_POLL_SECONDS, (time.monotonic() - began) / _BUSY_SHARE), 2.0)
            if began >= roll_call:
                again |= self._abandoned(head, left, takers)
                progress.running = len(takers)
                roll_call = began + max(min(1.0, claim_timeout() / 10), (time.monotonic() - began) / _BUSY_SHARE)
            for index in again:
                board.reopen(head.round, index)
                takers.pop(index, None)
            if again:
                head = dataclasses.replace(head, reopenings=head.reopenings + 1)
                board.post(head)
            progress.refresh()
        board.close(head.round)
        self._member.leave_round()

    def _abandoned(self, head: Head, left: set[int], takers: dict[int, str]) -> set[int]:
        """The tasks whose members are gone. `takers` remembers who has each."""
        held = self._board.taken(head.round) & left
        for index in takers.keys() - held:
            del takers[index]
        # A mark is empty for a moment after it is made. One that stays so was left by a member that died just then.
        new = held - takers.keys()
        takers |= {index: self._board.taker(head.round, index) for index in held if not takers.get(index)}
        alive = self._roll.alive()
        return {index for index, name in takers.items() if name not in alive and (name or index not in new)}

    def require_lead(self) -> None:
        if any(claim.is_lost() for claim in self._claims):
            raise Deposed

    def stop_workers(self) -> None:
        self._board.close(self._round)
        self._member.close()
