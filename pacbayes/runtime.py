"""Where and how work is carried out. Nothing here changes what is claimed."""

import os
import platform
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from pacbayes._version import __version__
from pacbayes.digests import digest
from pacbayes.errors import PACBayesError

T = TypeVar("T")
Curves = list[dict[str, float]]
"""One row an epoch. Keys are ``prior/…`` or ``posterior/…``."""

ACCELERATORS = ("cpu", "cuda", "gpu", "mps", "auto")


@dataclass(frozen=True)
class Runtime:
    """``trainer`` holds Lightning's settings; ``listener`` hears each row of the curves."""

    trainer: Mapping[str, Any] = field(default_factory=dict)
    progress: bool = False
    listener: Callable[[dict[str, float]], None] = lambda row: None
    checkpoints: Path | None = None
    prior_cache: Path | None = None

    @property
    def device(self) -> torch.device:
        name = self.trainer.get("accelerator", "cpu")
        if name not in ACCELERATORS:
            raise PACBayesError(f"trainer.accelerator={name} is not one of {ACCELERATORS}.")
        if name in ("cuda", "gpu", "auto") and torch.cuda.is_available():
            return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if name in ("mps", "gpu", "auto") and torch.backends.mps.is_available():
            return torch.device("mps")
        if name not in ("cpu", "auto"):
            raise PACBayesError(f"trainer.accelerator={name}, but torch finds no such device.")
        return torch.device("cpu")

    def environment(self) -> dict[str, str]:
        """What can change the noise or the rounding, and so decides whether a replay is exact."""
        device = self.device
        if device.type == "cuda":
            hardware = torch.cuda.get_device_name(device)
        else:
            info = Path("/proc/cpuinfo")
            models = (
                re.findall(r"^model name\s*: (.*)", info.read_text(), re.M) if info.exists() else []
            )
            name = models[0] if models else platform.processor()
            hardware = f"{name} ({torch.backends.cpu.get_cpu_capability()})"
        return {
            "pacbayes": __version__,
            "torch": str(torch.__version__),
            "device": device.type,
            "hardware": hardware,
            "threads": str(torch.get_num_threads()),
        }

    @contextmanager
    def stage(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        """Show a progress bar, and yield the function that advances it."""
        if not self.progress or rank() > 0:
            yield lambda steps: None
            return
        columns = ("{task.description:<24}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
            task = bar.add_task(title, total=total)
            yield lambda steps: bar.advance(task, steps)
            bar.update(task, completed=total)


QUIET = Runtime()


class Stopwatch:
    """Seconds spent in named parts, and as ``other`` the rest since it was made."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._parts: dict[str, float] = {}

    @contextmanager
    def time(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._parts[part] = self._parts.get(part, 0.0) + time.perf_counter() - start

    def seconds(self) -> dict[str, float]:
        other = time.perf_counter() - self._start - sum(self._parts.values())
        return self._parts | {"other": other}


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def from_first_rank(value: T) -> T:
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, src=0)
    return box[0]


def join_ranks(device: torch.device, *, meeting: Path | None = None) -> None:
    """Join the process group that a launcher such as torchrun describes in the environment.

    The ranks meet through the file ``meeting``, or else at the environment's address.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        size = int(os.environ["WORLD_SIZE"])
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=dist.FileStore(str(meeting), size) if meeting else None,
            rank=int(os.environ["RANK"]),
            world_size=size,
        )


def derive_seed(*purpose: object) -> int:
    return int(digest(*purpose)[:8], 16)


def reseed(*purpose: object) -> None:
    """Seed every global generator that a user's network or augmentation might draw from."""
    seed = derive_seed(*purpose)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def seeded(*purpose: object) -> Iterator[None]:
    """Reseed the global generators, and give the caller their own state back afterwards."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(devices=devices))
        reseed(*purpose)
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Score in true float32: bf16 or TF32 would round most of the weight noise away."""
    backends: Any = torch.backends
    switches = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    if torch.cuda.is_initialized():
        switches += [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    with ExitStack() as stack:
        for switch in switches:
            if switch.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
        for device_type in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(torch.no_grad())
        yield
