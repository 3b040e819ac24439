"""A lock in an object store, made of conditional writes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import parse_qsl
from uuid import uuid4

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from raysegda.errors import InputError
from raysegda.storage.retry import WAITS
from raysegda.storage.store import StorePath

RENEW_SECONDS = 2
# A lease that nobody renews for this long is that of a command that was killed.
LAPSE_SECONDS = 15
CONFLICTS = {"PreconditionFailed", "ConditionalRequestConflict"}


def _client(query: str) -> Any:
    """For the store that PyArrow reaches with these options. PyArrow has no conditional writes."""
    options = dict(parse_qsl(query.removeprefix("?")))
    endpoint = options.get("endpoint_override")
    if endpoint and "://" not in endpoint:
        endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
    config = Config(
        connect_timeout=10,
        retries={"max_attempts": 2},
        request_checksum_calculation="when_required",
    )
    return boto3.Session().client("s3", options.get("region"), endpoint_url=endpoint, config=config)


class Lease:
    """The holder keeps changing an object, which needs no clock that the machines agree on."""

    def __init__(self, path: StorePath) -> None:
        if not str(path).startswith("s3://"):
            raise InputError(f"Cannot write to {path.parent}. Give a directory or an s3:// URI.")
        bucket, _, key = path.path.partition("/")
        self._path, self._object = path, {"Bucket": bucket, "Key": key}
        self._s3 = _client(path.storage_options["query"])
        self._owner = uuid4().hex

    def _read(self) -> tuple[str, str] | None:
        """The owner and the version."""
        with suppress(self._s3.exceptions.NoSuchKey):
            found = self._s3.get_object(**self._object)
            return found["Body"].read().decode(errors="replace").partition(" ")[0], found["ETag"]
        return None

    def _write(self, replaced: tuple[str, str] | None) -> bool:
        condition = {"IfMatch": replaced[1]} if replaced else {"IfNoneMatch": "*"}
        try:
            self._s3.put_object(**self._object, Body=f"{self._owner} {uuid4()}", **condition)
        except ClientError as error:
            if error.response["Error"]["Code"] in CONFLICTS:
                return False
            raise
        return True

    def acquire(self) -> bool:
        try:
            seen, deadline = self._read(), time.monotonic() + LAPSE_SECONDS
            if seen:
                WAITS.warning("Waiting to see whether %s is still in use.", self._path.parent)
            while seen and time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 4)
                if (now := self._read()) and now != seen:
                    return False
                seen = now
            return self._write(seen)
        except (BotoCoreError, ClientError) as error:
            raise InputError(
                f"Cannot write to {self._path.parent}: {error}\n"
                "Check the bucket, its endpoint and the keys."
            ) from error

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Renew the lease, then release it. One that was taken over in an outage is left alone."""

        def renew() -> None:
            while not released.wait(RENEW_SECONDS):
                with suppress(BotoCoreError, ClientError):
                    if (now := self._read()) and now[0] == self._owner:
                        self._write(now)

        released = threading.Event()
        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            with suppress(BotoCoreError, ClientError):
                if (now := self._read()) and now[0] == self._owner:
                    self._s3.delete_object(**self._object)
