import os
import pickle
from uuid import uuid4

import boto3
import numpy as np
import pytest
from downloads import save
from moto.server import ThreadedMotoServer

from raysegda import api
from raysegda.data import shards
from raysegda.data.frames import Frames
from raysegda.errors import InputError
from raysegda.storage import cache, files, lease, retry
from raysegda.storage.locks import exclusive
from raysegda.storage.paths import locate


def test_cache_keeps_to_its_limit_by_evicting_only_its_own_unused_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSEGDA_CACHE", str(tmp_path))
    monkeypatch.setenv("RAYSEGDA_CACHE_GB", "0.0001")
    monkeypatch.setattr(cache, "MIN_FREE_BYTES", 0)
    (tmp_path / "thesis").write_bytes(bytes(200_000))
    os.utime(tmp_path / "thesis", (0, 0))
    for number in range(30):
        cache.write_entry(f"a/{number}", bytes(10_000))
        os.utime(next(tmp_path.glob(f"*/a/{number}")), (number, number))
        assert cache.read_entry("a/0") == bytes(10_000)
        assert sum(path.stat().st_size for path in tmp_path.glob("*/a/*")) <= 100_000
    assert [cache.read_entry(f"a/{number}") is None for number in (1, 29)] == [True, False]
    with cache.entry_lock("a/29"):
        assert (cache.map_entry("a/29"), cache.map_entry("a/1")) == (bytes(10_000), None)
    cache.write_entry("huge", bytes(100_001))
    assert cache.read_entry("huge") is None and cache.read_entry("a/29")
    assert (tmp_path / "thesis").exists()
    monkeypatch.setenv("RAYSEGDA_CACHE_GB", "lots")
    with pytest.raises(InputError, match="RAYSEGDA_CACHE_GB is 'lots'"):
        cache.write_entry("a/0", b"")


@pytest.fixture
def store(monkeypatch):
    """A bucket's URI, with the endpoint among its options."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = f"127.0.0.1:{server.get_host_and_port()[1]}"
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    bucket = uuid4().hex
    boto3.client("s3", "us-east-1", endpoint_url=f"http://{address}").create_bucket(Bucket=bucket)
    yield f"s3://{bucket}/a [1] #%20b?endpoint_override={address}&scheme=http&region=us-east-1"
    server.stop()


def test_files_in_a_store_behave_as_on_a_disk(store, tmp_path):
    assert str(locate(store)) == store
    with pytest.raises(InputError, match="holds `::`"):
        locate(store) / "a::b"
    for root in (locate(store), tmp_path):
        folder = root / "run"
        assert not folder.exists() and not list(folder.glob("*")) and not files.file_sizes(folder)
        with pytest.raises(FileNotFoundError):
            (folder / "none").read_bytes()
        files.write_text(folder / "log.gz", "a")
        stamp = files.file_stamp(folder / "log.gz")
        files.append_bytes(folder / "log.gz", b"b")
        files.copy_file(folder / "log.gz", folder / "deep/copy.txt")
        files.write_bytes(folder / "empty", b"")
        assert stamp != files.file_stamp(folder / "log.gz")
        assert files.file_sizes(folder) == {"log.gz": 2, "empty": 0}
        (copy,) = (folder / "deep").glob("*.txt")
        assert copy == locate(str(copy)) == pickle.loads(pickle.dumps(copy))
        assert (copy.stem, copy.is_file(), folder.is_dir()) == ("copy", True, True)
        assert cache.fetched(copy).read_bytes() == b"ab"
        assert (folder / "empty").read_bytes() == b""
        copy.unlink()
        copy.unlink(missing_ok=True)
        files.remove_tree(folder)
        assert not (folder / "log.gz").exists()


def test_one_command_holds_a_lease_and_a_dead_ones_lapses(store, monkeypatch, caplog):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    folder = locate(store)
    with exclusive(folder), pytest.raises(InputError, match="in use by another"), exclusive(folder):
        pass
    assert not (folder / ".lock").exists()
    # Both have found no holder.
    assert [lease.Lease(folder / ".lock")._write(None) for _ in range(2)] == [True, False]
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0.1)
    with exclusive(folder):
        (folder / ".lock").write_bytes(b"successor")
    assert "Waiting to see whether s3://" in caplog.text


@pytest.mark.parametrize("where", ["disk", "store", "store, uncached"])
def test_dataset_prepared_again_while_open_is_never_read(where, store, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSEGDA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("RAYSEGDA_CACHE_GB", "0" if "uncached" in where else "1")
    monkeypatch.setattr(shards, "SHARD_ROWS", 1)
    out = tmp_path / "out" if where == "disk" else locate(store)
    (tmp_path / "classes.txt").write_text("a\nb\nc")

    def prepare(mask):
        files.remove_tree(out)
        for name in "ab":
            save(tmp_path / f"src/images/{name}.png", np.zeros((8, 8, 3), np.uint8))
            save(tmp_path / f"src/labels/{name}.png", mask.astype(np.uint8))
        return api.prepare("folder", tmp_path / "src", str(out))[""]

    first = prepare(np.ones((8, 8)))
    assert first.label(0).all()
    prepare(np.ones((8, 8)))
    assert first.label(0).all()
    second = prepare(2 * np.eye(8))
    for read in (lambda: Frames(first, None).label(1), lambda: first.index):
        with pytest.raises(InputError, match="was prepared again"):
            read()
    assert Frames(second, None).label(1).sum() == 16
    assert Frames(prepare(np.ones((8, 8))), None).label(1).all()


def test_a_wait_says_what_it_is_for_and_other_errors_are_not_retried(monkeypatch, caplog):
    monkeypatch.setattr(retry, "PAUSE_SECONDS", 0)
    errors = [KeyError("wrong key"), OSError("away"), OSError("away")]

    def call():
        raise errors.pop()

    with pytest.raises(KeyError):
        retry.patiently(call, lambda error: isinstance(error, OSError), "the store")
    assert caplog.messages == ["Waiting for the store, for up to 15 minutes: away"]
