"""Small pieces of text for a terminal."""

import shutil

from riffle.escaping import printable

# That of a pipe, unless COLUMNS is set.
_NO_LIMIT = 10**9


def terminal_width() -> int:
    return shutil.get_terminal_size((_NO_LIMIT, 0)).columns


def shortened(text: str, width: int) -> str:
    """Printable, and at most that many cells of a terminal wide."""
    from rich.cells import cell_len, set_cell_size

    shown = printable(text[: width + 1])
    is_whole = len(text) <= width and cell_len(shown) <= width
    return shown if is_whole else set_cell_size(shown, max(width - 3, 0)).rstrip() + "..."[:width]


def align(table: list[list[str]], sides: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(f"{c:{side}{width}}" for c, side, width in zip(row, sides, widths, strict=True)).rstrip()
        for row in table
    ]


def size(amount: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if amount < 1000:
            return f"{amount:.0f} B" if unit == "B" else f"{amount:.1f} {unit}"
        amount /= 1000
    return f"{amount:.1f} TB"
