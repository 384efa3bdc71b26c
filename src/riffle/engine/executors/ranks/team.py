"""Join the ranks that run one command, and lead or follow until the job has ended."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from riffle.engine.executors.base import Executor
from riffle.engine.executors.ranks.board import Board, write_private
from riffle.engine.executors.ranks.leader import Deposed, Leader, Roll
from riffle.engine.executors.ranks.member import Member
from riffle.engine.options import Options
from riffle.engine.summary import Summary
from riffle.errors import RiffleError, explain_os_error
from riffle.storage.claims import Claim, pause_seconds

Lead = Callable[[Executor], Summary]
_Outcome = Summary | RiffleError


def work_together(folder: Path, options: Options, lead: Lead, ran: Counter[str]) -> Summary:
    """`folder` is for ranks of this very command. The units that this rank runs are added to `ran`, by output."""
    _make(folder)
    must_lead = False
    try:
        while True:
            rank = _Rank(folder, options, ran)
            outcome = rank.take_part(lead)
            # A rank that stalled may have written since the others tidied up, so it must look for itself.
            must_lead = outcome is None or (must_lead and not rank.has_led)
            if outcome is None and rank.has_joined:  # What the user has asked for since is not for it to undo.
                options = dataclasses.replace(options, update=False)
            if isinstance(outcome, RiffleError):
                raise outcome
            if outcome is not None and not must_lead:
                return outcome
    finally:
        _clear_if_last(folder)


class _Rank:
    def __init__(self, folder: Path, options: Options, ran: Counter[str]) -> None:
        self._folder, self._options = folder, options
        self._member = Member(secrets.token_hex(8), options, ran)
        self._presence = Claim(folder / "members", self._member.name)
        self._lead = Claim(folder, "leader")
        self._own_file = folder / f"members/{self._member.name}.own"
        self.has_joined = self.has_led = False

    def take_part(self, lead: Lead) -> _Outcome | None:
        """None if the others gave this rank up."""
        try:
            self._presence.poll()
        except FileNotFoundError:  # The last of an earlier team is removing the folder.
            return None
        try:
            with self._presence, contextlib.closing(self._member):
                write_private(self._own_file)
                self.has_joined = True
                outcome = self._follow() or self._run_as_leader(lead)
                return None if self._presence.is_lost() and not self.has_led else outcome
        except (Deposed, FileNotFoundError):
            return None
        finally:
            self._own_file.unlink(missing_ok=True)

    def _follow(self) -> _Outcome | None:
        """None once this rank has the lead."""
        board, news = None, time.monotonic()
        while (state := self._lead.poll()) != "ours":
            if state == "finished" and board and (outcome := board.outcome()):
                return outcome
            if self._presence.is_lost():
                raise Deposed
            if self._lead.holder and (board is None or board.folder.name != self._lead.holder):
                board = Board(self._folder / self._lead.holder, self._own_file)
            seconds = pause_seconds(time.monotonic() - news)
            if board and (head := board.head()):
                news = time.monotonic() if self._member.work(board, head, seconds) else news
            else:
                # NFS can fail one read of the head. Leaving then would keep tasks that nobody reopens.
                if not (board and self._member.is_in_open_round(board)):
                    self._member.leave_round()
                time.sleep(seconds)
        return None

    def _run_as_leader(self, lead: Lead) -> _Outcome:
        with self._lead:
            self._member.leave_round()
            board, roll = Board(self._folder / self._lead.holder, self._own_file), Roll(self._folder / "members")
            outcome: _Outcome
            try:
                with Leader(self._options, board, [self._lead, self._presence], self._member, roll) as executor:
                    outcome = lead(executor)
            except (RiffleError, OSError) as error:
                outcome = error if isinstance(error, RiffleError) else explain_os_error(error)
            if self._lead.is_lost():  # What went wrong may be the new leader's doing.
                raise Deposed
            with contextlib.suppress(OSError):  # Without it, the others find out for themselves.
                board.conclude(outcome)
                roll.alive()
            self.has_led = True
            return outcome


def _make(folder: Path) -> None:
    """Notes how many folders it made, so that a refused job leaves none behind."""
    missing = sum(not path.exists() for path in folder.parents)
    with contextlib.suppress(FileNotFoundError):  # The last of an earlier team is removing it.
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"made.{missing}").touch()


def _clear_if_last(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if not Roll(folder / "members").alive():
            made = max((int(note.suffix[1:]) for note in folder.glob("made.*")), default=0)
            shutil.rmtree(folder, ignore_errors=True)
            for path in folder.parents[: max(made, 2)]:
                os.rmdir(path)
