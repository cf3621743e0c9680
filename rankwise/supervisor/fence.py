"""Stops the ranks of a node that is cut off from the hub, but still reaches the run directory.

A supervisor that cannot reach the hub says so with a file, which it removes once its rank is dead. A hub that gives up
on silent ranks leaves a mark, and waits for those files to go. A node that is powered off has made none, and so delays
nothing.
"""

import logging
import os
import time
from collections.abc import Sequence

from rankwise.results.files import forget_failed_lookups
from rankwise.results.layout import AttemptDir

logger = logging.getLogger(__name__)

NOTICE_S = 3.0
"""A supervisor that has been silent for so long has noticed that, and has made its file if it can."""
PATIENCE_S = 5.0
"""For a node that was cut off, and has died since."""
POLL_S = 0.05


class CutOff:
    """One supervisor's side. It is of use only on a node that shares the run directory."""

    def __init__(self, attempt: AttemptDir, rank: int) -> None:
        self._given_up_marker = attempt.given_up_marker
        self._marker = attempt.rank(rank).cut_off_marker
        self._is_marked = False

    def was_given_up(self) -> bool:
        """Say that the rank runs without its hub, and return whether the run has gone on without it."""
        if not self._is_marked:
            self._is_marked = True
            try:
                self._marker.touch()
            except OSError as error:
                logger.debug("The hub will not wait for this rank to be killed: %s", error)
        forget_failed_lookups(self._given_up_marker)
        return os.path.exists(self._given_up_marker)

    def end(self) -> None:
        """Take that back, as the hub answers again or the rank is dead."""
        if not self._is_marked:
            return
        self._is_marked = False
        try:
            self._marker.unlink(missing_ok=True)
        except OSError as error:
            logger.debug("The hub may wait for this rank in vain: %s", error)


def give_up(attempt: AttemptDir) -> None:
    """Tell the attempt's supervisors that cannot reach the hub to kill their ranks."""
    try:
        attempt.given_up_marker.touch()
    except OSError as error:
        logger.warning("Ranks that do not answer may still be running: %s", error)


def wait_until_killed(attempt: AttemptDir, ranks: Sequence[int], silent_s: float) -> None:
    """After `give_up`, wait for the end of those of `ranks` that are alive. They have been silent for `silent_s`."""
    time.sleep(max(0.0, NOTICE_S - silent_s))
    deadline = time.monotonic() + PATIENCE_S
    for marker in (attempt.rank(rank).cut_off_marker for rank in ranks):
        forget_failed_lookups(marker)
        while os.path.exists(marker) and time.monotonic() < deadline:
            time.sleep(POLL_S)
