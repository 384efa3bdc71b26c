"""Fuzz the parsers in `targets/` with atheris: `make fuzz`, or `make fuzz ARGS="--seconds 600 tables"`.

A target has `seeds()`, and `check(data, folder)`, which asserts what must hold and names the outcome. The first input
of each kind of failure is kept in work/fuzz/TARGET, and `--replay FILE TARGET` shows it again.
"""

import argparse
import importlib
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = HERE.parents[1] / "work/fuzz"
TARGETS = sorted(path.stem for path in HERE.glob("targets/*.py"))
# The sanitizer makes Python three times as slow.
WITH_KERNELS = ("cleaning", "fasttext_files", "json_kernels", "masks")
# A hang or a huge allocation ends the run, as a crash does. Kernels give no coverage, so every seed is kept.
LIMITS = ["-timeout=60", "-rss_limit_mb=4000", "-malloc_limit_mb=2500", "-max_len=8192", "-keep_seed=1"]


def launch(name, options):
    import bounds

    environment = os.environ | (bounds.environment(WORK / "checked-cache") if name in WITH_KERNELS else {})
    command = [sys.executable, __file__, "--within", "--seconds", str(options.seconds), name]
    return subprocess.run(command + ["--replay", options.replay] * bool(options.replay), env=environment).returncode


def fuzz(name, options, folder):
    import atheris

    if name in WITH_KERNELS:
        import bounds

        bounds.check_addresses()
    # numba cannot compile instrumented functions.
    compiled = [path for path in HERE.parents[1].glob("src/riffle/**/*.py") if "kernels" in path.read_text()]
    left_out = [".".join(path.relative_to(HERE.parents[1] / "src").with_suffix("").parts) for path in compiled]
    with atheris.instrument_imports(include=["riffle", "targets"], exclude=[*left_out, "riffle.kernels"]):
        target = importlib.import_module(f"targets.{name}")
    if options.replay:
        sys.exit(print(target.check(Path(options.replay).read_bytes(), folder)))
    (corpus := WORK / name / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds := list(target.seeds())):
        (corpus / f"seed-{number}").write_bytes(seed)
    outcomes, failures, end = Counter(), set(), math.inf

    def attempt(data):
        try:
            outcomes[target.check(data, folder)] += 1
        except Exception as error:
            outcomes["failed"] += 1
            frame = [own for own in traceback.extract_tb(error.__traceback__) if "-packages" not in own.filename][-1]
            if (kind := f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}") not in failures:
                failures.add(kind)
                (WORK / name / kind).write_bytes(data)
                print(f"{WORK / name / kind}: {error!a:.600}", flush=True)
        if time.process_time() > end:
            done = f"{outcomes.total():,} executions in {time.process_time():.0f} s of processor time"
            print(f"{name}: {done}, {len(failures)} findings, {dict(outcomes)}", flush=True)
            shutil.rmtree(folder)
            os._exit(bool(failures))  # libFuzzer never returns, and takes an ordinary exit for a crash.

    for seed in seeds[:12]:  # They compile the kernels, which would pass for a hang.
        attempt(seed)
    end = time.process_time() + options.seconds
    atheris.Setup(
        [name, str(corpus), f"-artifact_prefix={WORK / name}/", "-detect_leaks=0", "-verbosity=0", *LIMITS], attempt
    )
    atheris.Fuzz()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=180, help="of processor time, for each target")
    parser.add_argument("--replay", metavar="FILE")
    parser.add_argument("--within", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.path.append(str(HERE.parent))
    if options.within:
        with tempfile.TemporaryDirectory() as folder:
            fuzz(*options.targets, options, Path(folder))
    sys.exit(max(abs(launch(name, options)) for name in options.targets or TARGETS))
