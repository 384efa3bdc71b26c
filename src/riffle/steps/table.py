"""The kinds of step, besides those of the annotators."""

from riffle.engine.steps import Step
from riffle.steps.annotate import Annotate
from riffle.steps.block.step import Block
from riffle.steps.bucket import Bucket
from riffle.steps.clean.step import Clean
from riffle.steps.decontaminate.step import Decontaminate
from riffle.steps.dedup.step import Dedup
from riffle.steps.keep import Keep
from riffle.steps.mask.step import Mask
from riffle.steps.select import Select

STEPS: dict[str, type[Step]] = {
    "annotate": Annotate,
    "block": Block,
    "bucket": Bucket,
    "clean": Clean,
    "decontaminate": Decontaminate,
    "dedup": Dedup,
    "keep": Keep,
    "mask": Mask,
    "select": Select,
}
