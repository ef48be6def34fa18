"""Running a sweep with Hydra's grid sweeper or its Optuna sweeper.

Picking the best of several jobs is multiple testing, so every job's bound is corrected for the
size of the whole search. The search is therefore read from the command before any job starts.
"""

import itertools
import json
import logging
import os
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pacbayes.app.cli.common import show_error, show_notices
from pacbayes.app.cli.hydra_app import (
    HydraApp,
    as_dict,
    assignment,
    chosen_keys,
    for_plugins,
    job_section,
    job_values,
    one_line,
)
from pacbayes.app.cli.ranks import launch
from pacbayes.app.config import with_listed_kinds
from pacbayes.app.report.sweep_tables import leaderboard_csv, summary_records
from pacbayes.app.sweeps.counting import Search, ranked_bound
from pacbayes.app.sweeps.folder import job_folders, record_job
from pacbayes.app.sweeps.results import Sweep, read_sweep
from pacbayes.app.sweeps.running import STUDY_FILE, RunningSweep, claimed_sweep, open_study
from pacbayes.certificate import Certificate
from pacbayes.certificate.digests import digest
from pacbayes.certificate.search import Axis
from pacbayes.runs.folder import LEADERBOARD_FILE, each_dashboard, is_finished
from pacbayes.support.errors import PACBayesError
from pacbayes.support.files import write_file

log = logging.getLogger(__name__)

# Optuna is told each bound as a share of the largest loss, and this for a trial without one: NaN or
# an exception would end the search.
WORST_BOUND = 1.0


def run_sweep(app: HydraApp, overrides: Sequence[str]) -> bool:
    """Run or resume a sweep, print its leaderboard, and return whether a job is contradicted."""
    from pacbayes.app.report.report import write_report
    from pacbayes.app.report.terminal import print_leaderboard

    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise PACBayesError(
            "Under torchrun every process would start the whole sweep. Start it once, with "
            "trainer.devices set: each job then starts its own processes."
        )
    given = {override.partition("=")[0].lstrip("+") for override in overrides}
    if "hydra.run.dir" in given and "hydra.sweep.dir" not in given:
        log.warning("A sweep ignores hydra.run.dir. Its folder is hydra.sweep.dir.")
    master = app.compose(overrides)
    search = declared_search(app, master)
    folder = Path(master.hydra.sweep.dir).resolve()
    _, runs = search.counts
    jobs = runs * max(len(search.replicates), 1)
    overrides = [
        *overrides,
        assignment("hydra.sweep.dir", for_plugins(folder)),
        "hydra.mode=MULTIRUN",
        *_prepare_ray(master),
    ]
    with claimed_sweep(folder, search) as running:
        started = 0
        if search.adaptive_trials:
            started = len(job_folders(folder))
            overrides += _study_overrides(master.hydra.sweeper, folder, started=started)
        _print_plan(search)
        resume = f"To resume, repeat the command with hydra.sweep.dir={folder}"
        try:
            if started < jobs:
                app.run(partial(_job, running, Path.cwd()), overrides)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(resume) from None
        except HydraException:
            raise
        except Exception as error:  # Jobs raise nothing, and each launcher has its own types.
            raise PACBayesError(f"The launcher failed: {one_line(error)} {resume}") from error
        sweep = read_sweep(folder)
        write_file(folder / LEADERBOARD_FILE, leaderboard_csv(sweep))
        write_report(folder)
        _log_table(sweep, running, master)
        print_leaderboard(sweep)
        if len(sweep.jobs) < jobs and not search.adaptive_trials:
            raise PACBayesError(
                f"Only {len(sweep.jobs)} of the {jobs} jobs could use their folders. "
                "Fix the errors above, and repeat the command."
            )
    return bool(sweep.contradicted)


def _print_plan(search: Search) -> None:
    """Say how δ is shared, and how to leave any seeds out of that."""
    priors, runs = search.counts
    each = f", in each of {len(search.replicates)} replicates" if search.replicates else ""
    print(
        f"This sweep shares its confidence among {priors} prior(s) and {runs} run(s){each}. This "
        "union bound corrects for choosing the best."
    )
    seeds = [key for key in ("seed", "split_seed") if key in search.keys]
    if seeds and not search.replicates and not search.adaptive_trials:
        print(
            "Each seed counts as another prior. To report a mean over them instead, add "
            f"'certificate.replicates=[{','.join(seeds)}]'."
        )


def _log_table(sweep: Sweep, running: RunningSweep, master: DictConfig) -> None:
    """Send the finished sweep's table to wandb and TensorBoard, if all its jobs used them."""
    logger = master.get("logger")
    logger_is_swept = any(key.startswith("logger") for key in sweep.keys)
    if not logger or logger_is_swept or not sweep.certificates:
        return
    keys = ("kind", "listed", "project", "entity", "group", "tags", "mode")
    try:
        settings = with_listed_kinds({key: logger[key] for key in keys if key in logger})
        for kind, options in each_dashboard(settings).items():
            if kind != "csv":  # The table is in table.csv, and a dashboard takes seconds to import.
                from pacbayes.app.report.dashboards import log_table

                log_table(options, running.folder, summary_records(sweep), group=running.name)
    except (PACBayesError, OmegaConfBaseException) as error:
        log.warning(f"The dashboard lacks the sweep's table: {one_line(error)}")


def _prepare_ray(master: DictConfig) -> list[str]:
    """Set the environment for Ray's launcher, and return any overrides that it needs."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = OmegaConf.select(master, "hydra.launcher.ray.init")
    if ray and ray.get("address") == "local":
        # Otherwise Ray replaces 127.0.0.1 with the machine's outward address.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    elif ray and "object_store_memory" not in ray:
        # Otherwise the launcher gives a size, which a running cluster refuses.
        return ["+hydra.launcher.ray.init.object_store_memory=null"]
    return []


def declared_search(app: HydraApp, master: DictConfig) -> Search:
    """Read the search from ``master``, the config that is composed before the sweep is expanded.

    It may be declared on the command line or in any config file.
    """
    sweeper = master.hydra.sweeper
    lines = as_dict(master.hydra.overrides, resolve=False)
    params = [f"{key}={value}" for key, value in (sweeper.params or {}).items()]
    parsed = OverridesParser.create(app.loader).parse_overrides([*params, *lines["task"]])
    adaptive = _is_adaptive(sweeper)

    axes = []
    # For each override, its alternatives. Only a swept config group has more than one here.
    choices = [[line] for line in lines["hydra"]]
    # As in the sweepers, the last mention of a key is the one that counts.
    last_mentions = {override.get_key_element(): override for override in parsed}
    for element, override in last_mentions.items():
        written = str(override.input_line)
        if not override.is_sweep_override():
            choices.append([written])
            continue
        is_group = bool(app.loader.get_group_options(override.key_or_group))
        values = _optuna_values(override) if adaptive else _listed_values(override)
        axes.append(Axis(key=_key(override), written=written, values=values, is_group=is_group))
        if is_group:
            choices.append([f"{element}={value}" for value in override.sweep_string_iterator()])
    commands = list(itertools.product(*choices))
    variants = [as_dict(app.compose(command), resolve=False) for command in commands]
    for variant in variants:
        del variant["hydra"]
    chosen = list(map(chosen_keys, variants, commands))
    return Search(axes, variants, chosen, sweeper.n_trials if adaptive else None)


def _is_adaptive(sweeper: DictConfig) -> bool:
    """Whether the sweeper is Optuna's, not Hydra's grid. What cannot be counted is refused."""
    name = sweeper._target_.rpartition(".")[2]
    if name == "BasicSweeper":
        return False
    if name != "OptunaSweeper":
        raise PACBayesError(
            f"The priors that {name} tries cannot be counted beforehand, so its best bound "
            "would not hold. Use a plain -m sweep or sweep=optuna."
        )
    for key in ("search_space", "custom_search_space"):
        if sweeper[key]:
            raise PACBayesError(
                f"The priors in hydra.sweeper.{key} cannot be counted beforehand. Declare the "
                "search on the command line or in hydra.sweeper.params."
            )
    direction = getattr(sweeper.direction, "name", sweeper.direction)  # An enum or a text.
    if direction != "minimize":
        raise PACBayesError(
            f"hydra.sweeper.direction={direction} is not allowed: the search minimises one "
            "number, the bound. Leave it out."
        )
    for key in ("n_trials", "n_jobs"):
        if sweeper[key] < 1:
            raise PACBayesError(f"hydra.sweeper.{key}={sweeper[key]} must be at least 1.")
    return True


def _listed_values(axis: Override) -> Sequence[object] | None:
    """Return the values that a grid gives, or None for a continuum."""
    values = list(axis.sweep_string_iterator()) if axis.is_discrete_sweep() else None
    if values == []:
        raise PACBayesError(f"{axis.input_line} has no values. Give it at least one.")
    return values


def _optuna_values(axis: Override) -> Sequence[object] | None:
    """List the values that Optuna can give, or None for a continuum. A range includes its end."""
    from hydra_plugins.hydra_optuna_sweeper._impl import create_optuna_distribution_from_override
    from optuna import distributions

    if axis.value_type == ValueType.GLOB_CHOICE_SWEEP:
        raise PACBayesError(f"Optuna cannot read {axis.input_line}. List the values.")
    try:
        # Private, but the count must be of what the sweeper really does.
        space = create_optuna_distribution_from_override(axis)
    except (ValueError, AssertionError) as error:
        raise PACBayesError(f"Optuna cannot read {axis.input_line}: {error}") from error
    if isinstance(space, distributions.CategoricalDistribution):
        return space.choices
    if isinstance(space, distributions.DiscreteUniformDistribution):
        return range(round((space.high - space.low) / space.q) + 1)
    return range(space.low, space.high + 1, space.step) if hasattr(space, "step") else None


def _study_overrides(sweeper: DictConfig, folder: Path, *, started: int) -> list[str]:
    """Open the study, and return overrides that run its remaining trials in new folders."""
    storage = sweeper.storage or f"sqlite:///{for_plugins(folder / STUDY_FILE)}"
    name = sweeper.study_name or f"pacbayes-{digest(str(folder))[:8]}"
    open_study(folder, storage, name)
    overrides = [
        assignment("hydra.sweeper.study_name", name),
        f"hydra.sweeper.n_trials={sweeper.n_trials - started}",
    ]
    if not sweeper.storage:
        overrides.append(assignment("hydra.sweeper.storage", storage))
    if started:
        overrides.append(assignment("hydra.sweep.subdir", f"{started}+${{hydra.job.num}}"))
    if "seed" in sweeper.sampler:
        # A resumed search with the same seed would propose its first trials again.
        overrides.append(f"hydra.sweeper.sampler.seed={(sweeper.sampler.seed or 0) + started}")
    return overrides


def _key(override: Override) -> str:
    return override.get_key_element().lstrip("+~")


def _job(sweep: RunningSweep, cwd: Path, composed: DictConfig) -> float:
    """Run one job, perhaps on another machine, and return its bound."""
    from pacbayes.app.report.terminal import print_job

    show_notices()
    if cwd.is_dir() and not job_section("job")["chdir"]:
        os.chdir(cwd)  # A Ray worker starts elsewhere, and would read relative paths from there.
    folder = Path(job_section("runtime")["output_dir"])
    command = job_section("overrides")["task"]
    overrides = OverridesParser.create().parse_overrides(command)
    given = {_key(override): override.value() for override in overrides}
    # JSON has no NaN or infinity, so they are kept as text.
    swept = json.dumps({key: given[key] for key in sweep.search.keys})
    settings = json.loads(swept, parse_constant=str)
    try:
        record_job(folder, settings, "It did not finish.")
        values = job_values(composed, cwd)
        config = sweep.job_config(folder, values, chosen_keys(values, command))
        if not is_finished(folder):
            launch(config, folder, sweep=sweep.name)
        record_job(folder, settings, None)
        certificate = Certificate.read(folder)
        print_job(folder, settings, certificate)
        if certificate.contradicted:
            return WORST_BOUND
        return ranked_bound(certificate) / certificate.risk.ceiling
    except (Exception, SystemExit) as error:  # A user's model may raise anything.
        if isinstance(error, SystemExit) and _came_from_launcher(error):
            raise  # The launcher is stopping this process, and will run the job again.
        failure = str(error)
        if not isinstance(error, PACBayesError):
            traceback.print_exc()
            failure = f"{type(error).__name__}: {one_line(error)}"
        show_error(f"Job {folder.name} failed: {failure}")
        with suppress(PACBayesError):
            record_job(folder, settings, failure)
        return WORST_BOUND


def _came_from_launcher(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
    return bool(packages & {"submitit", "ray"})
