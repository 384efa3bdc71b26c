"""A rank as a worker: it takes tasks from the board, its own share first."""

import random
from collections import Counter, deque
from pathlib import Path

from riffle.engine.executors.pool import Pool
from riffle.engine.executors.ranks.board import Board, Head
from riffle.engine.options import Options

# After so many tasks in a row prove taken, one listing is cheaper than trying on.
_MISSES_BEFORE_LISTING = 8


class Member:
    def __init__(self, name: str, options: Options, ran: Counter[str]) -> None:
        self.name, self._rank, self._ran = name, options.rank, ran
        self._pool = Pool(options)
        self._round: tuple[Path, int] | None = None
        self._reopenings = 0
        self._candidates: deque[int] = deque()
        self._must_list = False

    def work(self, board: Board, head: Head, seconds: float) -> bool:
        """Start what there is room for, and wait that long at most for news. Returns whether a task ended."""
        if self._round != (board.folder, head.round):
            self.leave_round()
            self._pool.prepare(head.needs, head.warm_up)
            self._round, self._must_list = (board.folder, head.round), True
            self._candidates = deque(range(self._rank.number, head.tasks, self._rank.world))
        self._must_list |= head.reopenings != self._reopenings
        self._reopenings = head.reopenings
        self._fill(board, head)
        ended = [event for event in self._pool.poll(seconds) if event[1] != "advance"]
        for index, kind, value in ended:
            board.report(head.round, index, self.name, (kind, value, value.__cause__ if kind == "failed" else None))
            if kind == "done":
                self.count_unit(head.output)
        return bool(ended)

    def count_unit(self, output: str | None) -> None:
        if output:
            self._ran[output] += 1

    def _fill(self, board: Board, head: Head) -> None:
        misses = listings = 0
        while self._pool.has_room:
            if misses >= _MISSES_BEFORE_LISTING or (self._must_list and not self._candidates):
                # In an order of its own, so that ranks do not all reach for the same task.
                free = sorted(set(range(head.tasks)) - board.taken(head.round))
                random.Random(self.name).shuffle(free)
                free.sort(key=lambda index: index % self._rank.world != self._rank.number)
                self._candidates, self._must_list, misses = deque(free), False, 0
                listings += 1
            if not self._candidates or listings > 1:
                return
            index = self._candidates.popleft()
            if task := board.take(head.round, index, self.name):
                self._pool.start(index, *task)
            misses = 0 if task else misses + 1

    def leave_round(self) -> None:
        """Tasks that still run are nobody's any more, and must not write once the job has moved on."""
        if self._pool.running:
            self._pool.close()
        self._round = None

    def is_in_open_round(self, board: Board) -> bool:
        folder, number = self._round[:2] if self._round else (None, 0)
        return folder == board.folder and (board.folder / f"{number}/tasks").exists()

    def close(self) -> None:
        self._pool.close()
        self._round = None
