"""Requeues a job that has lost its batch host: `python -m launchers.slurm.sentinel RUN_DIR BATCH_HOST`.

A job with spare nodes is submitted with --no-kill, so that it outlives a node. Slurm 22.05 then also lets it outlive
the node of its controller, and it would idle until its time limit. So this runs on some of the other nodes.
"""

import logging
import signal
import sys
import time

from rankwise.config import hosts
from rankwise.errors import Refused
from rankwise.execution.interfaces import NoAnswer
from rankwise.log import log_to_stderr
from rankwise.results.layout import RunDir
from rankwise.supervisor.protocol import SIGN_OF_LIFE_S, WARNINGS

from . import client
from .allocation import SlurmAllocation

logger = logging.getLogger("rankwise.launchers")

LOOK_EVERY_S = 2 * SIGN_OF_LIFE_S


def main(run_dir: str, batch_host: str) -> None:
    """Wait until Slurm has taken the batch host out of the job, and requeue the job."""
    log_to_stderr()
    for number in WARNINGS:
        signal.signal(number, signal.SIG_IGN)
    run = RunDir(run_dir)
    allocation = SlurmAllocation(run)
    last_sign = None
    while True:
        time.sleep(LOOK_EVERY_S)
        sign_before, last_sign = last_sign, _sign_of_life(run)
        # Slurm is asked only while the hub is silent, so a healthy job adds nothing to its load.
        if last_sign == sign_before and _has_left_the_job(batch_host, allocation.job_id):
            break
    try:
        allocation.requeue(set(), give_up=lambda: False)
    except Refused as error:
        logger.error("The job has lost its batch host, and is ended, as %s", error)
        client.ask("scancel", allocation.job_id)


def _sign_of_life(run: RunDir) -> float | None:
    """Return when the run's hub last touched its nonce file, or None if that cannot be told."""
    try:
        attempts = run.attempts()
        return attempts[-1].nonce.stat().st_mtime if attempts else None
    except OSError:
        return None


def _has_left_the_job(host: str, job_id: str) -> bool:
    try:
        job = client.details(job_id)
    except NoAnswer as error:
        logger.debug("The job's nodes are not known: %s", error)
        return False
    return job.get("JobState") == "RUNNING" and host not in hosts.expand(job["NodeList"])


if __name__ == "__main__":
    main(*sys.argv[1:])
