"""Small models, which the fastText library trains."""

import random

import fasttext
from helpers import EXAMPLE_TEXTS

SCRIPTS = ["Привет мир как дела", "你好 世界 今天 天气", "مرحبا بالعالم اليوم", "नमस्ते दुनिया आज", "naïve café 👩‍🔬 ÿþ"]


def train(path, texts, labels=2, **options):
    """Labelled by length, which gives the model something to learn."""
    ranked = sorted(texts, key=len)
    lines = [f"__label__{i * labels // len(ranked)} {' '.join(text.split())}\n" for i, text in enumerate(ranked)]
    random.Random(0).shuffle(lines)
    path.with_suffix(".txt").write_text("".join(lines))
    # With under ten threads the library leaves part of its matrix uninitialized.
    options = {"wordNgrams": 2, "dim": 10, "bucket": 5003, "lr": 0.5, "epoch": 10, "thread": 12, "verbose": 0} | options
    model = fasttext.train_supervised(str(path.with_suffix(".txt")), **options)
    model.save_model(str(path))
    return model


def train_small(path, **options):
    return train(path, (EXAMPLE_TEXTS + SCRIPTS) * 10, **options)
