"""The outputs of stages that lie in a folder which the user names."""

from dataclasses import dataclass
from typing import Any

from riffle.engine.ledger import Ledger
from riffle.engine.output import contents_of, fetch_records, outputs_within, plan_and_manifest
from riffle.engine.plan import Plan, has_plan, load_plan, stage_of
from riffle.errors import RefusedError
from riffle.storage.places import Named, Place, absolute, listed, place

CHANGED_SINCE_RUN = "changed by another command since the run"


@dataclass(frozen=True)
class StageOutput:
    """The output of one stage, or that of `run`, which holds others."""

    folder: Place
    plan: Plan
    manifest: dict[str, Any] | None

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.folder, [])

    def lost_parts(self) -> list[Place]:
        listed = (self.folder / name for name in (self.manifest or {}).get("parts", ()))
        return [folder for folder in listed if load_plan(folder) is None]

    def changed_parts(self) -> list[Place]:
        """Those that another command has made anew, so that the stages of the run no longer follow from each other."""
        listed = (self.manifest or {}).get("parts", {}).items()
        return [self.folder / name for name, held in listed if contents_of(self.folder / name) not in (held, None)]


def with_records(output: Named) -> Place:
    """For a command that reads all of its records."""
    fetch_records(root := listed(place(output)))
    return root


def find_parts(output: Place) -> list[StageOutput]:
    found = ((folder, *plan_and_manifest(folder)) for folder in outputs_within(output))
    return [StageOutput(folder, plan, manifest) for folder, plan, manifest in found if plan]


def lacks_categories(folder: Place) -> bool:
    """A run's `shuffled/` is no output itself, and only the run knows which categories belong there."""
    around = absolute(folder).parent
    if has_plan(folder) or not has_plan(around) or stage_of(around) != "run":
        return False
    run = find_parts(listed(around))[0]
    return not run.manifest or any(lost.parent.name == absolute(folder).name for lost in run.lost_parts())


def not_an_output(output: Place) -> RefusedError:
    problem = "holds no records of riffle's" if output.exists() else "does not exist"
    return RefusedError(f"{output} {problem}. Give the OUTPUT folder of `riffle build`, of `riffle run` or of a stage.")
