"""A run's resolved config, and whether two are the same job. It imports no code that it names."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from pacbayes.certificate.budget import CertificateSettings
from pacbayes.certificate.risks import as_risk
from pacbayes.support.errors import PACBayesError
from pacbayes.support.settings import Settings
from pacbayes.training.settings import PosteriorSettings, PriorSettings

if TYPE_CHECKING:
    from pacbayes.data.task import Task
    from pacbayes.runs.split_task import SplitTask

PATH_KEYS = {
    "data": ("root", "path", "test_path", "unlabelled_path"),
    "model": ("weights",),
    "posterior": ("start",),
}
PLUGS = ("objective", "optimizer", "scheduler", "learner", "callbacks")
Group = dict[str, Any]


class Config(Settings):
    """The top level. Each group is checked by what it is handed to."""

    prefix = ""

    data: Group
    model: Group
    prior: Group
    augment: Group
    objective: str | Group
    posterior: Group
    certificate: Group
    logger: Group | None = None
    trainer: Group
    seed: Annotated[int, Field(ge=0, lt=2**53)]
    split_seed: Annotated[int, Field(ge=0, lt=2**32)] | None
    prior_cache: str | None = None
    risk: Group = Field(default={"name": "error"})
    callbacks: Group | None = None
    tags: list[str | int] | None = None

    def _check(self) -> None:
        for key in {"objective", "callbacks"} & set(self.posterior):
            raise PACBayesError(f"posterior.{key} is not a setting. Did you mean {key}?")
        gaussian = self.model.get("gaussian")
        patterns = gaussian if isinstance(gaussian, list) else [gaussian]
        if gaussian is not None and not all(isinstance(p, str | int) for p in patterns):
            raise PACBayesError(f"model.gaussian={gaussian} must be a name or a list of names.")
        self.settings()
        if "matrix" in self.risk and self.risk.get("name") != "cost":
            raise PACBayesError("risk.matrix is not a setting of this risk. It needs risk=cost.")
        as_risk(self.risk)

    def settings(
        self, make_plug: Callable[[str, Any], Any] | None = None
    ) -> tuple[PriorSettings, PosteriorSettings, CertificateSettings]:
        """Users' code is left out, unless ``make_plug(key, value)`` is given to build it."""

        def plugged(prefix: str, values: Group) -> Group:
            named = {k: v for k, v in values.items() if k in PLUGS and _names_code(v)}
            plugs = {k: make_plug(prefix + k, v) for k, v in named.items()} if make_plug else {}
            return {k: v for k, v in values.items() if k not in named} | plugs

        top_level = plugged("", {"objective": self.objective, "callbacks": self.callbacks})
        return (
            PriorSettings(**plugged("prior.", self.prior)),
            PosteriorSettings(**top_level, **plugged("posterior.", self.posterior)),
            CertificateSettings(**self.certificate),
        )

    def task(self, stored: Mapping[str, Any] | None = None) -> "Task":
        """The rows that ``data`` describes, read now. ``stored`` is a run's ``inputs.json``."""
        from pacbayes.data.tasks import load_task

        is_table = self.data.get("kind") == "table"
        return load_task(
            self.data,
            split_seed=self.split_seed,
            prior_fraction=partial(self.settings()[0].split_fraction, needs_statistics=is_table),
            model=self.model,
            regression=as_risk(self.risk).regression,
            stored=stored,
        )

    def split_task(self) -> "SplitTask":
        from pacbayes.runs.split_task import split_task

        prior, regression = self.settings()[0], as_risk(self.risk).regression
        return split_task(self.task(), prior=prior, seed=self.split_seed, regression=regression)

    @property
    def gaussian(self) -> list[str] | None:
        chosen = self.model.get("gaussian")
        if chosen is None:
            return None
        return [str(name) for name in (chosen if isinstance(chosen, list) else [chosen])]


def checked(config: Mapping[str, Any]) -> Config:
    """The config with absolute paths, so that it means the same from any folder."""
    values = Config(**config).model_dump()
    for group, keys in PATH_KEYS.items():
        for key in keys:
            if (given := values[group].get(key)) is None:
                continue
            path = Path(str(given)).expanduser().absolute()
            if key != "root" and not path.exists():  # What a root lacks is downloaded.
                raise PACBayesError(
                    f"{group}.{key}={given} does not exist. It was sought at {path}."
                )
            values[group][key] = str(path)
    return Config(**values)


def _names_code(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, str) and bool({".", ":"} & set(value)))


# A sweep's folder holds a digest of its config, in which format 1 had these keys even when unset.
UNSET_IN_FORMAT_1 = """
    args batch_size classes complexity_floor day_first decimal drop encoding epochs factory fraction
    gamma gaussian header kinds label lr path prior_cache relative_std root runs_tried sampling
    sheet size slack statement std surrogate test_path theorem trials unlabelled_path
    validation_fraction weights
"""
FORMER_DEFAULTS: dict[str, dict[str, float]] = {
    "model": {"width": 600, "depth": 3, "dropout": 0},
    "prior": {"epochs": 20, "label_smoothing": 0.1},
}


def shaping_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """``config`` less its dashboard, and less the keys added since format 1 that are unset."""

    def without_unset(group: Mapping[str, Any]) -> dict[str, Any]:
        kept = UNSET_IN_FORMAT_1.split()
        given = {k: v for k, v in group.items() if (k, v) != ("family", "gaussian")}
        return {k: v for k, v in given.items() if k in kept or v not in (None, {}, [])}

    return {
        key: without_unset(value) if isinstance(value, Mapping) else value
        for key, value in without_unset(config).items()
        if key not in ("logger", "tags") and (key, value) != ("risk", {"name": "error"})
    }


def with_former_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """``config`` as format 1 composed the same command."""
    former = {**config, "split_seed": config.get("split_seed") or 0}
    for group, defaults in FORMER_DEFAULTS.items():
        values = config[group]
        former[group] = {k: defaults.get(k) if v is None else v for k, v in values.items()}
    return former


def described(value: object) -> Any:
    """A Python argument as plain data that every process agrees on. Code is known by its name."""
    if isinstance(value, Settings):
        value = {k: v for k, v in value if v != type(value).model_fields[k].default}
    elif isinstance(value, partial):
        value = {"function": value.func, "args": value.args, **value.keywords}
    if isinstance(value, Mapping):
        return {str(key): described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)
