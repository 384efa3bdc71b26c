"""The plan of an output: the settings that affect its results, and the identity of each input."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from riffle.engine.records import BOOKKEEPING, FORMAT
from riffle.errors import RefusedError, RiffleError
from riffle.formats.files.discovery import Input, InputFile
from riffle.storage.fetching import start_of
from riffle.storage.folders import status_of
from riffle.storage.identity import hash_value
from riffle.storage.places import Place, afresh, real_name

_MOST_CHANGES_LISTED = 10
_COMMIT_OF = "the commit of "


@dataclass(frozen=True)
class Plan:
    stage: str
    settings: dict[str, Any]
    inputs: dict[str, list[int]]
    """By name, each file's size and modification time."""

    @classmethod
    def of(cls, stage: str, settings: dict[str, Any], files: Iterable[InputFile] = ()) -> "Plan":
        # Through JSON, so that a new plan compares equal to the same plan read from disk.
        return cls(stage, json.loads(json.dumps(settings)), {f.name: [f.size, f.mtime_ns] for f in files})

    @cached_property
    def id(self) -> str:
        return hash_value([self.stage, self.settings, self.inputs])

    def encode(self, *, of_run: bool, origin: Place | None) -> bytes:
        # The id comes first, so that `plan_id` need not read a long list of inputs.
        stored = {"format": FORMAT, "id": self.id, "stage": self.stage, "of_run": of_run, "settings": self.settings}
        stored |= {"origin": origin and hash_value(real_name(origin)), "inputs": self.inputs}
        return json.dumps(stored).encode()


def was_made_from(output: Place, folder: Place) -> bool:
    return json.loads(plan_path(output).read_bytes()).get("origin") == hash_value(real_name(folder))


def plan_path(output: Place) -> Place:
    return output / BOOKKEEPING / "plan.json"


def has_plan(output: Place) -> bool:
    return status_of(plan_path(output)) is not None


def load_plan(output: Place) -> Plan | None:
    path = plan_path(output)
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise RefusedError(f"{output} was written by a newer riffle. Upgrade riffle to use it.")
        if (plan := Plan(stored["stage"], stored["settings"], stored["inputs"])).id != stored["id"]:
            raise ValueError("its checksum is wrong")
        return plan
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise RefusedError(f"{path} is damaged. Restore it, or use a new output folder.") from error


def earlier_settings(output: Place) -> dict[str, Any]:
    return plan.settings if (plan := load_plan(output)) else {}


def describe_commits(inputs: Iterable[Input]) -> dict[str, str]:
    return {f"{_COMMIT_OF}{name}": commit for own in inputs for name, commit in own.commits.items()}


def planned_commits(output: Place) -> dict[str, str]:
    settings = earlier_settings(output)
    return {name.removeprefix(_COMMIT_OF): settings[name] for name in settings if name.startswith(_COMMIT_OF)}


def plan_id(output: Place) -> str | None:
    found = re.search(rb'"id": "(\w+)"', _plan_head(afresh(output)))
    return found[1].decode() if found else None


def require_standing(plans: Iterable[tuple[Place, str]]) -> None:
    """Of each output, that it still has the plan of that id."""
    for output, planned in plans:
        if plan_id(output) != planned:
            raise RiffleError(f"Another run has taken over {output} with other settings or inputs.")


def stage_of(output: Place) -> str | None:
    found = re.search(rb'"stage": "(\w+)"', _plan_head(output))
    return found[1].decode() if found else None


def is_of_run(output: Place) -> bool:
    """Whether `riffle run` planned this stage's output, and not a command of the user's own."""
    return b'"of_run": true' in _plan_head(output)


def _plan_head(output: Place) -> bytes:
    try:
        return start_of(plan_path(output), 128)
    except (FileNotFoundError, NotADirectoryError):
        return b""


def setting_changes(old: dict[str, Any], new: dict[str, Any], within: str = "") -> Iterator[str]:
    for key in {**old, **new}:
        name, was, now = f"{within}{key}", old.get(key), new.get(key)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from setting_changes(was, now, f"{name}: ")
        elif key not in old or key not in new:
            yield f"{name} {'is new' if key in new else 'is gone'}"
        elif was != now and max(len(str(was)), len(str(now))) > 120:
            yield f"{name} changed"
        elif was != now:
            yield f"{name} was {json.dumps(was, ensure_ascii=False)}, now {json.dumps(now, ensure_ascii=False)}"


def refusal(output: Place, changes: list[str]) -> RefusedError:
    listed = changes[:_MOST_CHANGES_LISTED]
    if len(changes) > len(listed):
        listed.append(f"and {len(changes) - len(listed):,} more")
    return RefusedError(
        f"{output} was made with other settings or inputs:\n"
        + "".join(f"  - {change}\n" for change in listed)
        + "Pass --update to redo what that affects, or use a new output folder."
    )
