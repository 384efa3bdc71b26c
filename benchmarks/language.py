"""The `language` step beside py3langid, whose model it uses."""

import resource
import statistics
import subprocess
import time
from collections.abc import Iterator

from benchmarks.corpus import Corpus
from benchmarks.measure import Command, Row, clear, ratio
from benchmarks.stages import RIFFLE


def language(corpus: Corpus, rounds: int) -> Iterator[Row]:
    """riffle's figure is a whole command. The peer's is its loop alone, over the distinct pages, scaled to all."""
    import py3langid

    (profile := corpus.work / "language.toml").parent.mkdir(parents=True, exist_ok=True)
    profile.write_text('[[annotator]]\nkind = "language"\n')
    command = [*RIFFLE, "annotate", corpus.jsonl(), corpus.work / "out", "--profile", profile]
    texts, ours, theirs = [row["text"] for row in corpus.rows], [], []
    copies = sum(file.stat().st_size for file in corpus.jsonl().iterdir()) / len(corpus.lines)
    _processor_seconds(command, corpus)  # Fills the cache.
    py3langid.classify("Loads the model.")
    for _ in range(rounds):
        ours.append(_processor_seconds(command, corpus))
        started = time.process_time()
        for text in texts:
            py3langid.classify(text)  # Without probabilities, which is its fastest.
        theirs.append((time.process_time() - started) * copies)
    work = f"`annotate` with `language`, {corpus.gigabytes:g} GB, processor time"
    yield ratio(work, statistics.median(ours), "py3langid", statistics.median(theirs), 15)


def _processor_seconds(command: Command, corpus: Corpus) -> float:
    clear(corpus.work / "out")
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
