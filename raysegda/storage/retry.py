"""Riding out the outage of a server that has answered before."""

import logging
from collections.abc import Callable

import tenacity

SECONDS = 900
PAUSE_SECONDS = 2
PAUSES_PER_NOTICE = 15
# Tells the user what a command is waiting for.
WAITS = logging.getLogger("raysegda.waits")


def patiently[T](call: Callable[[], T], is_outage: Callable[[Exception], bool], what: str) -> T:
    """Repeat `call` while it fails with an outage of `what`, such as "the MLflow server"."""

    def tell(state: tenacity.RetryCallState) -> None:
        if state.outcome and state.attempt_number % PAUSES_PER_NOTICE == 1:
            minutes = (SECONDS - (state.seconds_since_start or 0)) / 60
            error = state.outcome.exception()
            WAITS.warning("Waiting for %s, for up to %.0f minutes: %s", what, minutes, error)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, Exception) and is_outage(e)),
        stop=tenacity.stop_after_delay(SECONDS),
        wait=tenacity.wait_fixed(PAUSE_SECONDS),
        before_sleep=tell,
        reraise=True,
    )(call)
