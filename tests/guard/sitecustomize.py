"""Put on the PYTHONPATH of a command under test: blocks and records any reach past loopback."""

import os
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


sys.addaudithook(refuse_outside)
