"""What the report adds to `riffle run`, with the default profile, which leaves it the least time."""

import shutil
import statistics
from collections.abc import Iterator

from benchmarks.corpus import Corpus
from benchmarks.measure import Row, median_seconds, seconds_of
from benchmarks.stages import RIFFLE


def report(corpus: Corpus, rounds: int) -> Iterator[Row]:
    """The report's time is what a finished run takes longer when its page is missing."""
    output = corpus.work / "out"
    command, page = [*RIFFLE, "run", corpus.jsonl(), output], output / "report.html"
    whole = median_seconds({"run": command}, output, rounds)["run"]
    seconds_of(command)
    differences = []
    for _ in range(2 * rounds + 1):
        page.unlink()
        differences.append(seconds_of(command) - seconds_of(command))
    shutil.rmtree(output)
    print(f"  report: {', '.join(f'{taken:.2f}' for taken in differences)} s", flush=True)
    own = statistics.median(differences)
    share = own / (whole - own)
    work, rest = "The report of `run`, profile `lite`", f"the stages: {whole - own:.3g} s"
    yield work, f"{own:.3g} s", rest, f"{share:.1%} more (target 10%)", share < 0.1
