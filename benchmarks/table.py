"""The table of docs/performance.md. Each row ends in a comment that names its benchmark."""

import re
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.measure import Row

PAGE = Path(__file__).parents[1] / "docs/performance.md"
HEADER = ["| Work | riffle | Peer | Result | Met |", "|---|---|---|---|---|"]

_BLOCK = re.compile(r"(?<=<!-- figures -->\n).*?(?=<!-- end -->)", re.DOTALL)


def table_line(benchmark: str, row: Row) -> str:
    *cells, met = row
    return f"| {' | '.join(cells)} | {'yes' if met else '**no**'} <!-- {benchmark} --> |"


def write_page(machine: str, order: list[str], measured: dict[str, list[str]]) -> None:
    """Replace the rows of the benchmarks that were run, and keep the others."""
    text = PAGE.read_text()
    old = _BLOCK.search(text)[0].splitlines()
    rows = [row for name in order for row in measured.get(name) or [r for r in old if f"<!-- {name} -->" in r]]
    PAGE.write_text(_BLOCK.sub(lambda _: "\n".join([*HEADER, *rows, "", machine, ""]), text))
    PAGE.with_suffix(".svg").write_text(draw(rows))
