"""Riding out the outage of a server that has answered before."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

SECONDS = 900
PAUSE_SECONDS = 2


def patiently(call: Callable[[], T], is_outage: Callable[[Exception], bool]) -> T:
    deadline = time.monotonic() + SECONDS
    while True:
        try:
            return call()
        except Exception as error:
            if not is_outage(error) or time.monotonic() > deadline:
                raise
            logging.getLogger(__name__).info("Trying again after: %s", error)
            time.sleep(PAUSE_SECONDS)
