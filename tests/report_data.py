"""Rows for reports to describe, and a reader of their pages."""

import re
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np
from helpers import EXAMPLE_TEXTS

from riffle.annotators.profile import built_in_thresholds
from riffle.engine.executors.local import LocalExecutor

EDU, ELI5, PRESELECT = "fineweb_edu_classifier_score", "fasttext_eli5_score", "fasttext_preselect_score"


CUTS = built_in_thresholds()


def fitting_scores(name, count, rng):
    """Each bucket is equally likely, as on the web pages that the cuts come from."""
    cuts = CUTS[name]
    ends = (1e-5, 1.0) if name != EDU else (-0.3, 3.6)
    return np.interp(rng.random(count) * 20, range(21), [ends[0], *cuts, ends[1]]).tolist()


def toolkit_columns(count=2000):
    rng = np.random.default_rng(0)
    return {
        "text": [f"{row}: {EXAMPLE_TEXTS[row % len(EXAMPLE_TEXTS)]}" for row in range(count)],
        "TopicClassifier": np.minimum(rng.geometric(0.2, count) - 1, 23).tolist(),
        "FormatClassifier": rng.integers(0, 24, count).tolist(),
        **{name: fitting_scores(name, count, rng) for name in (EDU, ELI5, PRESELECT)},
        "jais_token_count": (rng.lognormal(6, 1, count).astype(int) + 1).tolist(),
    }


def run_tasks_here(patch):
    """Starting workers for each small report would take most of the time."""
    patch.setattr(LocalExecutor, "_run", lambda _, work, *__: enumerate(t.run(lambda size: None) for t in work.tasks))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self._builder = TreeBuilder()
        self.feed(path.read_text(encoding="utf-8"))
        self.root = self._builder.close()

    def handle_starttag(self, tag, attrs):
        self._builder.start(tag, dict(attrs))
        if tag == "meta":
            self._builder.end(tag)

    def handle_endtag(self, tag):
        assert self._builder.end(tag).tag == tag

    def handle_data(self, data):
        self._builder.data(data)

    def section(self, key):
        return self.root.find(f".//*[@id='{key}']")

    def table(self, key, index=0):
        """The text of each cell, the headings first."""
        table = self.section(key).findall(".//table")[index]
        return [["" if cell.find("svg") is not None else text(cell) for cell in row] for row in table.iter("tr")]

    def chart(self, description):
        return next(svg for svg in self.root.iter("svg") if svg.get("aria-label") == description)

    def samples(self):
        return [(text(card[0]), text(card[1][1])) for card in self.section("samples").iter("figure")]


def text(element):
    return "".join(element.itertext()).strip()


def whole(cell):
    return int(re.match(r"[\d,]+", cell)[0].replace(",", ""))
