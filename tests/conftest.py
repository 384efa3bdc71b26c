import os
import random
from pathlib import Path

import hypothesis
import pytest
from helpers import SHARED, make_rows, read_jsonl, write_jsonl

hypothesis.settings.register_profile(
    "riffle", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("riffle")

# Kept between runs, as compiling the kernels takes a while, and apart from the user's own cache.
os.environ["RIFFLE_CACHE"] = str(Path(__file__).parents[1] / "work/test-cache")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "web").is_dir():
        pytest.skip("needs the real data in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def web_texts(shared):
    from helpers import read_rows

    return [row["text"] for row in read_rows(shared / "web")]


@pytest.fixture(scope="session")
def scored_pages(shared):
    return read_jsonl(shared / "quality/fineweb-edu-scored.jsonl.gz")


@pytest.fixture
def corpus(tmp_path):
    """Three small files of made-up pages."""
    rows = make_rows(300, random.Random(0))
    for index, name in enumerate(["a.jsonl", "b.jsonl.gz", "deep/c.jsonl.zst"]):
        write_jsonl(tmp_path / "in" / name, rows[index::3])
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, for this process and those that it starts."""
    monkeypatch.setenv("RIFFLE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
