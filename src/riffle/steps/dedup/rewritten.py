"""A copy is missed if an earlier build rewrote its text, and this one has not yet done the same."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from riffle.engine.plan import Plan
from riffle.steps.dedup.likeness import Likeness

_Described = Mapping[str, Any]
"""A step as a plan has it, which is without its kind."""


def rewrites_of(steps: Iterable[_Described]) -> set[str]:
    """The kinds of those that rewrite the text."""
    return set(filter(None, map(_rewriting_kind, steps)))


def _rewriting_kind(step: _Described) -> str | None:
    if "what" in step:
        return "mask"
    if "c4" in step.get("rules", ()):
        return "clean"
    is_python = any(key.startswith("annotator ") and own.get("rewrites") for key, own in step.items())
    return "python" if is_python else None


@dataclass(frozen=True)
class Rewrites:
    """Of an output, by kind."""

    of_texts: set[str]
    of_signatures: set[str]
    """Those before its first `dedup` that compares alike."""

    @classmethod
    def of(cls, plan: Plan, likeness: Likeness) -> "Rewrites":
        steps = [plan.settings[f"step {name}"] for name in plan.settings.get("the order of the steps", ())]
        signing = (at for at, step in enumerate(steps) if _serves(step, likeness))
        return cls(rewrites_of(steps), rewrites_of(steps[: next(signing, len(steps))]))


def _serves(step: _Described, likeness: Likeness) -> bool:
    return step.get("normalize") == likeness.normalize and bool(step.get("near") or not likeness.is_near)
