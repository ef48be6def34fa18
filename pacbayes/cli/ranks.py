"""Starting the processes of a distributed run on this machine.

Lightning's own launcher reruns the command line, which under a sweep would rerun the sweep. Here
each job starts its own ranks and hands them its finished config.
"""

import os
import socket
import sys
from pathlib import Path
from typing import Any

from pacbayes.cli.config import Config
from pacbayes.cli.console import show_notices
from pacbayes.errors import PACBayesError


def launch(config: Config, folder: Path, *, sweep: str | None = None) -> None:
    """Run one job, in as many processes as ``trainer.devices`` asks for."""
    import torch.multiprocessing as mp

    from pacbayes.cli.job import run_job
    from pacbayes.training.loop import check_trainer_settings

    check_trainer_settings(config.trainer)
    devices = config.trainer.get("devices", 1)
    if devices == 1 or "WORLD_SIZE" in os.environ or config.trainer.get("num_nodes", 1) > 1:
        run_job(config, folder, sweep=sweep)
        return
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    refusals = mp.get_context("spawn").SimpleQueue()
    ranks = mp.spawn(_rank, (devices, port, config, folder, sweep, refusals), devices, join=False)
    assert ranks is not None
    try:
        while not ranks.join():
            pass
    except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
        if not refusals.empty():
            raise PACBayesError(refusals.get()) from None
        raise PACBayesError(f"A rank failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        for process in ranks.processes:
            process.terminate()
            process.join()


def _rank(
    rank: int, size: int, port: int, config: Config, folder: Path, sweep: str | None, refusals: Any
) -> None:
    import torch

    from pacbayes.cli.job import run_job

    counts = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({key: str(value) for key, value in (counts | address).items()})
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(torch.get_num_threads() // size, 1))
    if rank == 0:
        show_notices()
    try:
        run_job(config, folder, sweep=sweep)
    except PACBayesError as error:
        refusals.put(str(error))
        sys.exit(1)
