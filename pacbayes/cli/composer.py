"""Hydra, driven directly: ``hydra.main`` leaves no moment between composing and launching."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the configs inside the package; a checkout has them beside it.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
HYDRA_BASE = "1.3"

Task = Callable[[DictConfig], Any]


@dataclass(frozen=True)
class Composer:
    hydra: Hydra
    name: str

    def declares_sweep(self, overrides: Sequence[str]) -> bool:
        config = self.hydra.compose_config(
            self.name, list(overrides), RunMode.MULTIRUN, validate_sweep_overrides=False
        )
        return config.hydra.mode == RunMode.MULTIRUN

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """The config with Hydra's own section. Overrides that sweep are left out."""
        return self.hydra.compose_config(self.name, list(overrides), RunMode.MULTIRUN)

    def parse(self, overrides: Sequence[str]) -> list[Override]:
        return OverridesParser.create(self.hydra.config_loader).parse_overrides(list(overrides))

    def is_group(self, key: str) -> bool:
        return bool(self.hydra.config_loader.get_group_options(key))

    def run(self, task: Task, overrides: Sequence[str]) -> None:
        errors: list[Exception] = []

        def caught(config: DictConfig) -> None:
            try:
                task(config)
            except Exception as error:
                errors.append(error)  # Hydra would print a line of its own above it.

        self.hydra.run(self.name, caught, list(overrides))
        if errors:
            raise errors[0]

    def multirun(self, task: Task, overrides: Sequence[str]) -> None:
        self.hydra.multirun(self.name, task, [*overrides, "hydra.mode=MULTIRUN"])


@contextmanager
def open_composer(options: Namespace) -> Iterator[Composer]:
    """``options`` are Hydra's own flags, which say where the configs are."""
    version.setbase(HYDRA_BASE)
    search = create_config_search_path(str(Path(options.config_path or CONF).absolute()))
    if options.config_dir:
        folder = Path(options.config_dir).absolute()
        search.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
    try:
        yield Composer(
            Hydra.create_main_hydra2("pacbayes", search), options.config_name or "config"
        )
    finally:
        GlobalHydra.instance().clear()


def as_dict(config: DictConfig, *, resolve: bool) -> dict[str, Any]:
    values = OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)
    return cast(dict[str, Any], values)
