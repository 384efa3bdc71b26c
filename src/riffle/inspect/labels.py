"""The names behind class ids."""

import json
from collections.abc import Mapping

_TOPICS = (
    "Adult", "Art & Design", "Software Dev.", "Crime & Law", "Education & Jobs", "Hardware", "Entertainment",
    "Social Life", "Fashion & Beauty", "Finance & Business", "Food & Dining", "Games", "Health", "History",
    "Home & Hobbies", "Industrial", "Literature", "Politics", "Religion", "Science & Tech.", "Software",
    "Sports & Fitness", "Transportation", "Travel",
)  # fmt: skip
_FORMATS = (
    "Academic Writing", "Content Listing", "Creative Writing", "Customer Support", "Comment Section", "FAQ",
    "Truncated", "Knowledge Article", "Legal Notices", "Listicle", "News Article", "Nonfiction Writing",
    "About (Org.)", "News (Org.)", "About (Pers.)", "Personal Blog", "Product Page", "Q&A Forum", "Spam / Ads",
    "Structured Data", "Documentation", "Audio Transcript", "Tutorial", "User Review",
)  # fmt: skip

BUILT_IN_LABELS: dict[str, tuple[str, ...]] = {"TopicClassifier": _TOPICS, "FormatClassifier": _FORMATS}
"""WebOrganizer's classes, for files that store no names, such as those of the toolkit."""


def labels_for(stored: object = None) -> dict[str, tuple[str, ...]]:
    """Names by column. `stored` is the "labels" entry of a Parquet footer or a manifest, and wins."""
    return BUILT_IN_LABELS | stored_labels(stored)


def stored_labels(stored: object) -> dict[str, tuple[str, ...]]:
    """As `labels_for`, without the built-in names."""
    entries = stored.items() if isinstance(stored, Mapping) else ()
    return {column: tuple(map(str, names)) for column, names in entries if isinstance(names, list)}


def class_label_features(footer: Mapping[bytes, bytes]) -> dict[str, tuple[str, ...]]:
    """The names that Hugging Face `datasets` stores for its `ClassLabel` columns, from a Parquet footer's entries."""
    try:
        features = json.loads(footer[b"huggingface"])["info"]["features"].items()
    except (LookupError, ValueError, TypeError, AttributeError):
        return {}
    return stored_labels({column: feature.get("names") for column, feature in features if isinstance(feature, dict)})
