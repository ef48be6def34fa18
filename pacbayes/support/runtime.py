"""Where work runs, how it is seeded and timed, and whether its progress is shown."""

import hashlib
import json
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn
from tqdm import tqdm

from pacbayes.support.devices import CPU
from pacbayes.support.ranks import rank

Featurizer = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Runtime:
    device: torch.device = CPU
    progress: bool = False
    feature_cache: Callable[[torch.nn.Module, Featurizer, torch.device], Featurizer] | None = None

    @contextmanager
    def bar(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        """Show a progress bar, and yield the function that advances it."""
        if not self.progress or rank() > 0:
            yield lambda steps: None
            return
        console = Console(stderr=True)
        if console.is_jupyter:  # There, rich draws no bar without ipywidgets.
            layout = "{desc:<24}{bar:40} {percentage:3.0f}% {elapsed}"
            with tqdm(desc=title, total=total, bar_format=layout, file=sys.stdout) as line:
                yield line.update
                line.n = total
            return
        columns = ("{task.description:<24}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        with Progress(*columns, console=console, refresh_per_second=2) as bar:
            task = bar.add_task(title, total=total)
            yield lambda steps: bar.advance(task, steps)
            bar.update(task, completed=total)


QUIET = Runtime()


def derive_seed(*purpose: object) -> int:
    return int(hashlib.sha256(json.dumps(purpose).encode()).hexdigest()[:8], 16)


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
