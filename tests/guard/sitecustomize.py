"""Put on the PYTHONPATH of a command under test: blocks any reach past loopback; may kill it."""

import os
import signal
import socket
import sys
from pathlib import Path


def refuse_outside(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if host not in (None, "", "localhost", "::1", "127.0.0.1", socket.gethostname()):
        with Path(os.environ["OUTSIDE_LOG"]).open("a") as log:
            log.write(f"{event} {host} in {sys.argv[0]}\n")
        raise OSError(f"The tests allow no connection to {host}")


def kill_while_writing(event, arguments):
    """Once: leaves half of the named file under its temporary name, as a kill would."""
    if event == "os.rename" and os.environ["KILL_WHILE_WRITING"] in str(arguments[1]):
        log = Path(os.environ["KILLED_LOG"])
        if not log.exists():
            log.touch()
            os.truncate(arguments[0], Path(arguments[0]).stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(refuse_outside)
if "KILL_WHILE_WRITING" in os.environ:
    sys.addaudithook(kill_while_writing)
