"""Running a module under a Lightning Trainer: its devices, progress bar and checkpoints."""

import inspect
import io
import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.accelerators import CUDAAccelerator
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.strategies import DDPStrategy

from pacbayes.certificate.digests import digest
from pacbayes.support.devices import find_device
from pacbayes.support.errors import PACBayesError, users_code
from pacbayes.support.files import write_file
from pacbayes.support.ranks import from_first_rank, world_size
from pacbayes.support.runtime import seeded
from pacbayes.support.settings import unknown_key
from pacbayes.training.cache import code_key
from pacbayes.training.module import TrainingModule
from pacbayes.training.runtime import PLAIN, TrainingRuntime, replay
from pacbayes.training.settings import as_tuple, check_lightning


def local_devices(trainer: Mapping[str, Any]) -> list[torch.device]:
    """One for each process on this machine."""
    device, given = _accelerator(trainer), trainer.get("devices", 1)
    if device.type == "cuda":
        with users_code(f"trainer.devices={given} is not allowed"):
            numbers = CUDAAccelerator.parse_devices(-1 if given == "auto" else given)
        return [torch.device("cuda", number) for number in numbers or ()]
    if isinstance(given, list | tuple) and all(type(number) is int for number in given):
        return [device] * len(given)
    count = 1 if given in ("auto", -1, "-1") else given
    return [device] * int(count) if str(count).isdecimal() else []


def process_count(trainer: Mapping[str, Any]) -> int:
    if type(nodes := trainer.get("num_nodes", 1)) is not int or nodes < 1:
        raise PACBayesError(f"trainer.num_nodes={nodes} is not allowed: it must be a count.")
    if not (devices := local_devices(trainer)):
        raise PACBayesError(
            f"trainer.devices={trainer['devices']} is not allowed: it must be a count, a list of "
            "devices' numbers, or auto."
        )
    return len(devices) * nodes


def own_device(trainer: Mapping[str, Any]) -> torch.device:
    """This process's device. A launcher may have started more processes than were asked for."""
    devices, local_rank = local_devices(trainer), int(os.environ.get("LOCAL_RANK", 0))
    if local_rank < len(devices):
        return devices[local_rank]
    return _accelerator(trainer)


def _accelerator(trainer: Mapping[str, Any]) -> torch.device:
    if ":" in str(given := trainer.get("accelerator", "cpu")):
        raise PACBayesError(f"trainer.accelerator={given} takes no number: set trainer.devices.")
    return find_device(given, "trainer.accelerator")


CHECKPOINT_SECONDS = 5.0


class Progress(pl.Callback):
    def __init__(self, advance: Callable[[int], None]) -> None:
        self.advance = advance

    def on_fit_start(self, trainer: pl.Trainer, module: Any) -> None:
        self.advance(len(module.curves) * module.steps_per_epoch)
        replay(module.curves, trainer.loggers)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.advance(1)


class EpochCheckpoint(Checkpoint):
    """Saves between epochs, where a run resumes exactly. ``ModelCheckpoint``'s timer does not."""

    def __init__(self, path: Path) -> None:
        self.path, self.saved_at = path, time.monotonic()

    def on_train_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        due = from_first_rank(time.monotonic() - self.saved_at >= CHECKPOINT_SECONDS)
        if due or trainer.should_stop or trainer.current_epoch + 1 == module.epochs:
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved_at = time.monotonic()

    def on_save_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: Any) -> None:
        checkpoint["stopped_early"] = trainer.should_stop

    def on_load_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: Any) -> None:
        trainer.should_stop = checkpoint.get("stopped_early", False)


class WholeFileIO(TorchCheckpointIO):
    """Lightning's own writer goes through the temporary folder, and so may leave half a file."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_file(Path(path), buffer.getvalue())

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # torch has a type for each way of being unreadable.
            raise PACBayesError(f"{path} is damaged. Delete it and run again.") from error


DEFAULTS = {"num_sanity_val_steps": 0, "inference_mode": False}
FIXED = {
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
}
# Advice that does not apply to the way we train.
SILENCED = (
    "GPU available but not used",
    "The number of training batches .* is smaller than the logging interval",
    r"Found \d+ module\(s\) in eval mode",
    "It is recommended to use .*sync_dist=True",
    "The 'val_dataloader' does not have many workers",
    "You defined a `validation_step` but have no `val_dataloader`",
    "Total length of `list` across ranks is zero",
    "The `srun` command is available on your system",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
)


def check_trainer_settings(settings: Mapping[str, Any]) -> None:
    own = {*FIXED, "self", "plugins", "enable_checkpointing", "max_epochs"}
    known = set(inspect.signature(pl.Trainer.__init__).parameters) - own
    for key in settings:
        if key in ("max_epochs", "max_epoch", "epochs"):
            raise PACBayesError(f"Set prior.epochs and posterior.epochs, not trainer.{key}.")
        if key not in known:
            raise unknown_key(key, known, prefix="trainer.")
    process_count(settings)
    if settings.get("strategy", "auto") not in ("auto", "ddp"):
        raise PACBayesError(f"trainer.strategy={settings['strategy']} must be auto or ddp.")
    if str(settings.get("precision", 32)) not in ("32", "32-true", "16-mixed", "bf16-mixed"):
        raise PACBayesError(
            f"trainer.precision={settings['precision']} would change the weights' type. Use "
            "32-true, 16-mixed or bf16-mixed."
        )
    check_lightning("trainer.callbacks", as_tuple(settings.get("callbacks")), "Callback")
    check_lightning("trainer.logger", as_tuple(settings.get("logger")), "Logger")


def train(module: TrainingModule, runtime: TrainingRuntime = PLAIN, *, key: str = "") -> None:
    """Fit ``module``, from its checkpoint if the runtime's folder holds one.

    ``key`` digests all that the module learns from, so that a checkpoint of other rows is not used.
    """
    if not module.epochs:
        return
    name, path = module.trains, None
    if runtime.checkpoints:
        if plugs := module.settings.plugs:
            key = digest(key, code_key(plugs))
        path = runtime.checkpoints / f"{name}-{key[:16]}.ckpt"
    with ExitStack() as stack:
        _contain_lightning(stack)
        stack.enter_context(seeded(name, module.seed))
        advance = stack.enter_context(runtime.bar(f"Training the {name}", module.total_steps))
        own = [Progress(advance), *([EpochCheckpoint(path)] if path else [])]
        trainer = _trainer(module.epochs, [*module.settings.callbacks, *own], runtime)
        try:
            with users_code(f"Training the {name} failed"):
                trainer.fit(
                    module, ckpt_path=path if path and path.exists() else None, weights_only=True
                )
        except SystemExit as stop:
            # Lightning answers SIGINT and SIGTERM by exiting, in the second case with status 0.
            raise KeyboardInterrupt from stop
    # Each rank has its own BatchNorm statistics.
    module.load_state_dict(from_first_rank(module.cpu().state_dict()))


def _trainer(epochs: int, callbacks: Iterable[pl.Callback], runtime: TrainingRuntime) -> pl.Trainer:
    settings: dict[str, Any] = {**DEFAULTS, **runtime.trainer, **FIXED}
    device = runtime.device
    devices = [device.index or 0] if device.type == "cuda" else 1
    if device.type == "cuda":  # Or one seed gives two priors, and a rerun is an unpaid attempt.
        settings.setdefault("deterministic", "warn")
    settings |= {"accelerator": device.type, "devices": devices, "strategy": "auto"}
    plugins: list[Any] = [WholeFileIO()]
    if world_size() > 1:
        local = int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))
        chosen = [d.index for d in local_devices(runtime.trainer) if d.type == "cuda"]
        settings |= {"devices": chosen if len(chosen) == local else local}
        settings |= {"num_nodes": world_size() // local}
        settings["strategy"] = DDPStrategy(find_unused_parameters=True)
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        # Otherwise Lightning would take the tasks of a SLURM allocation for ranks of this run.
        plugins.append(LightningEnvironment())
    # LearningRateMonitor insists on a logger, though its values also reach the curves without one.
    settings["logger"] = runtime.loggers or DummyLogger()
    settings["callbacks"] = [*as_tuple(settings.get("callbacks")), *callbacks]
    saving = any(isinstance(callback, Checkpoint) for callback in settings["callbacks"])
    with users_code("Lightning refused the trainer settings"):
        return pl.Trainer(
            max_epochs=epochs, enable_checkpointing=saving, plugins=plugins, **settings
        )


def _contain_lightning(stack: ExitStack) -> None:
    """Silence its banners, and restore the signal handlers and choice of kernels afterwards."""
    stack.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    stack.enter_context(warnings.catch_warnings())
    for message in SILENCED:
        warnings.filterwarnings("ignore", message)
    for package in ("pytorch_lightning", "lightning_fabric"):
        logger = logging.getLogger(f"{package}.utilities")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if (handler := signal.getsignal(number)) is not None:
                stack.callback(signal.signal, number, handler)
