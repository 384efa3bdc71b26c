"""Where encoders run, and in which precision."""

import contextlib
import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import get_args, get_type_hints

from riffle.errors import RefusedError, require_choice
from riffle.keys import Hardware

DEVICES, DTYPES = (get_args(get_type_hints(Hardware)[key]) for key in ("device", "dtype"))

# Of NVIDIA, its Jetsons, AMD, and WSL.
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/nvmap", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    dtype: str = "float32"


def check_choices(device: str, dtype: str) -> None:
    require_choice("--device", device, DEVICES)
    require_choice("--dtype", dtype, DTYPES)


def choose_device(device: str, dtype: str, gpus_elsewhere: bool | None = None) -> Device:
    """`gpus_elsewhere` says whether the workers have GPUs, if they run on other machines."""
    has_gpus = device != "cpu" and (bool(visible_gpus()) if gpus_elsewhere is None else gpus_elsewhere)
    if device == "cuda" and not has_gpus:
        cause = "PyTorch sees none. Check `nvidia-smi` and that torch is a CUDA build"
        if gpus_elsewhere is not None:
            cause = "the workers would have none. Ask for them with --gpus, or add them to the cluster"
        raise RefusedError(f"--device cuda needs a GPU, but {cause}; or pass --device cpu.")
    if dtype == "auto":  # bfloat16 would move several times as many pages to another bucket.
        dtype = "float16" if has_gpus else "float32"
    return Device("cuda" if has_gpus else "cpu", dtype)


def visible_gpus() -> tuple[str, ...]:
    """As CUDA_VISIBLE_DEVICES names them."""
    # Loading torch takes seconds, which a build that has all its values would spend on nothing else.
    if sys.platform == "linux" and "torch" not in sys.modules and not any(map(os.path.exists, _GPU_DRIVERS)):
        return ()
    import torch

    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return tuple(name.strip() for name in named.split(",")[:count]) if named else tuple(map(str, range(count)))


@cache
def cpu_flags() -> set[str]:
    with contextlib.suppress(OSError):
        return set(Path("/proc/cpuinfo").read_text().split())
    return set()
