"""Importing this puts off garbage collection, which takes a third of the time of large imports."""

import gc
import threading

START_UP_SECONDS = 20

_restore = threading.Timer(START_UP_SECONDS, gc.set_threshold, gc.get_threshold())
_restore.daemon = True
_restore.start()
gc.set_threshold(200_000)
