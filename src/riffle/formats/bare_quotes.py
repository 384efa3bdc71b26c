"""TSV is often written without quoting. Its quotes are then part of the text."""

import re

_UNCLOSED = r'"[^"]*(?:""[^"]*)*'
_QUOTED = re.compile(f'{_UNCLOSED}"')
_QUOTED_OR_UNCLOSED = re.compile(f'{_UNCLOSED}"?')


class BareQuotes:
    """The first cell that opens with a quote decides: no writer that quotes would give `"Yes," she said`."""

    def __init__(self) -> None:
        self._is_bare: bool | None = None

    def quoted(self, line: str) -> str:
        """The line on which a row begins, as a parser of CSV must get it."""
        if self._is_bare is False or not (line.startswith('"') or '\t"' in line):
            return line
        cells = line.rstrip("\r\n").split("\t")
        if self._is_bare is None:
            first = next(cell for cell in cells if cell.startswith('"'))
            self._is_bare = '""' not in first and not _QUOTED_OR_UNCLOSED.fullmatch(first)
        return "\t".join(map(_quoted, cells)) + "\n" if self._is_bare else line


def _quoted(cell: str) -> str:
    is_escaped = '""' in cell[1:-1] and _QUOTED.fullmatch(cell)
    return cell if is_escaped else '"' + cell.replace('"', '""') + '"'
