"""A sweep: read its declaration, run its jobs through any launcher, and rank them."""

import itertools
import json
import logging
import os
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig

from pacbayes.certificate import Certificate
from pacbayes.certificate.digests import digest
from pacbayes.cli.console import show_error, show_notices
from pacbayes.cli.hydra_app import HydraApp, as_dict, job_section
from pacbayes.cli.overrides import assignment, for_plugins, one_line
from pacbayes.cli.ranks import launch
from pacbayes.runs.config import checked, shaping_settings, with_former_defaults
from pacbayes.runs.folder import LEADERBOARD_FILE, PRIORS, SWEEP_FILE, changed_settings, is_finished
from pacbayes.support.errors import PACBayesError
from pacbayes.support.files import write_file
from pacbayes.sweeps.counting import Axis, count_search
from pacbayes.sweeps.folder import (
    SweepRecord,
    claimed_sweep,
    job_folders,
    read_sweep,
    record_job,
)

log = logging.getLogger(__name__)

# A search hears of each bound as a share of the largest loss, and this of a failed trial: NaN or an
# exception would end it, and teach it nothing.
WORST_BOUND = 1.0
Amendment = Callable[[dict[str, Any]], dict[str, Any]]


def run_sweep(app: HydraApp, overrides: Sequence[str]) -> None:
    """Succeeds if a best run can be named, even though other jobs failed."""
    from pacbayes.report.report import write_report
    from pacbayes.report.terminal import leaderboard_csv, print_leaderboard

    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise PACBayesError(
            "Under torchrun every rank would start the whole sweep. Start it once, with "
            "trainer.devices set: each job then starts its own ranks."
        )
    given = {override.partition("=")[0].lstrip("+") for override in overrides}
    if "hydra.run.dir" in given and "hydra.sweep.dir" not in given:
        log.warning("A sweep ignores hydra.run.dir. Its folder is hydra.sweep.dir.")
    master = app.compose(overrides)
    record, folder = declared_sweep(app, master), Path(master.hydra.sweep.dir).resolve()
    amend: Amendment = dict
    if (folder / SWEEP_FILE).exists() and (
        begun := declared_sweep(app, master, with_former_defaults)
    ).is_in(folder):
        record, amend = begun, with_former_defaults
    overrides = [
        *overrides,
        assignment("hydra.sweep.dir", for_plugins(folder)),
        "hydra.mode=MULTIRUN",
    ]
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    with claimed_sweep(folder, record):
        started = 0
        if _is_adaptive(master):
            from pacbayes.cli import optuna_study

            started = len(job_folders(folder))
            overrides += optuna_study.open_study(master.hydra.sweeper, folder, started=started)
            overrides += optuna_study.remaining_trials(master.hydra.sweeper, started=started)
        print(f"This sweep pays for {record.priors_tried} prior(s), {record.runs_tried} run(s).")
        resume = f"To resume, repeat the command with hydra.sweep.dir={folder}"
        try:
            if started < record.runs_tried:
                app.run(partial(_job, record, folder, amend), overrides)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(resume) from None
        except HydraException:
            raise
        except Exception as error:  # Jobs raise nothing, and each launcher has its own types.
            raise PACBayesError(f"The launcher failed: {one_line(error)} {resume}") from error
        sweep = read_sweep(folder)
        write_file(folder / LEADERBOARD_FILE, leaderboard_csv(sweep))
        write_report(folder)
        print_leaderboard(sweep)
        if len(sweep.jobs) < record.runs_tried and not _is_adaptive(master):
            raise PACBayesError(
                f"Only {len(sweep.jobs)} of the {record.runs_tried} jobs could use their folders. "
                "Mend the errors above, and repeat the command."
            )


def declared_sweep(app: HydraApp, master: DictConfig, amend: Amendment = dict) -> SweepRecord:
    """Count the sweep that ``master`` declares, on the command line or in any config file."""
    sweeper, lines = master.hydra.sweeper, as_dict(master.hydra.overrides, resolve=False)
    params = [f"{key}={value}" for key, value in (sweeper.params or {}).items()]
    parsed = OverridesParser.create(app.loader).parse_overrides([*params, *lines["task"]])
    adaptive, values_of = _is_adaptive(master), _listed_values
    if adaptive:
        from pacbayes.cli import optuna_study

        optuna_study.check(sweeper)
        values_of = optuna_study.grid

    axes, choices = [], [[line] for line in lines["hydra"]]
    # As in the sweepers, the last mention of a key is the one that counts.
    for element, override in {o.get_key_element(): o for o in parsed}.items():
        written = str(override.input_line)
        if not override.is_sweep_override():
            choices.append([written])
            continue
        is_group = bool(app.loader.get_group_options(override.key_or_group))
        values = values_of(override)
        axes.append(Axis(key=_key(override), written=written, values=values, is_group=is_group))
        if is_group:
            choices.append([f"{element}={value}" for value in override.sweep_string_iterator()])
    variants = [amend(as_dict(app.compose(c), resolve=False)) for c in itertools.product(*choices)]
    for variant in variants:
        del variant["hydra"]

    priors, runs = count_search(
        axes, variants, adaptive_trials=sweeper.n_trials if adaptive else None
    )
    settings = repr([shaping_settings(variant) for variant in variants])
    return SweepRecord(
        keys=list(dict.fromkeys(axis.key for axis in axes)),
        priors_tried=priors,
        runs_tried=runs,
        declaration=digest(settings, [axis.written for axis in axes], adaptive),
    )


def _is_adaptive(master: DictConfig) -> bool:
    """Whether the sweeper is Optuna's, rather than Hydra's grid. Any other is refused."""
    sweeper = master.hydra.sweeper._target_.rpartition(".")[2]
    if sweeper not in ("BasicSweeper", "OptunaSweeper"):
        raise PACBayesError(
            f"The priors that {sweeper} tries cannot be counted beforehand, so its best bound "
            "would not hold. Use a plain -m sweep or sweep=optuna."
        )
    return sweeper == "OptunaSweeper"


def _listed_values(axis: Override) -> Sequence[object] | None:
    values = list(axis.sweep_string_iterator()) if axis.is_discrete_sweep() else None
    if values == []:
        raise PACBayesError(f"{axis.input_line} has no values. Give it at least one.")
    return values


def _key(override: Override) -> str:
    return override.get_key_element().lstrip("+~")


def _job(record: SweepRecord, sweep: Path, amend: Amendment, composed: DictConfig) -> float:
    """Run one job, perhaps on another machine, and return its bound."""
    show_notices()
    folder = Path(job_section("runtime")["output_dir"])
    overrides = OverridesParser.create().parse_overrides(job_section("overrides")["task"])
    given = {_key(override): override.value() for override in overrides}
    # JSON has no NaN or infinity, so they are kept as text.
    settings = json.loads(json.dumps({key: given[key] for key in record.keys}), parse_constant=str)
    try:
        record_job(folder, settings, "It did not finish.")
        values = amend(as_dict(composed, resolve=True))
        values["prior_cache"] = values.get("prior_cache") or str(sweep / PRIORS)
        config = record.charged(checked(values))
        if not is_finished(folder) or changed_settings(folder, config.model_dump()):
            launch(config, folder, sweep=f"{sweep.name}-{digest(str(sweep))[:6]}")
        record_job(folder, settings, None)
        certificate = Certificate.read(folder)
        return certificate.bound / certificate.risk.ceiling
    except (Exception, SystemExit) as error:  # A user's model may raise anything.
        failure = str(error)
        if not isinstance(error, PACBayesError):
            traceback.print_exc()
            failure = f"{type(error).__name__}: {one_line(error)}"
        show_error(f"Job {folder.name} failed: {failure}")
        with suppress(PACBayesError):
            record_job(folder, settings, failure)
        return WORST_BOUND
