import os

import pytest

from raysegda.errors import InputError
from raysegda.storage import cache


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
    cache.write_entry("huge", bytes(100_001))
    assert cache.read_entry("huge") is None and cache.read_entry("a/29")
    assert (tmp_path / "thesis").exists()
    monkeypatch.setenv("RAYSEGDA_CACHE_GB", "lots")
    with pytest.raises(InputError, match="RAYSEGDA_CACHE_GB is 'lots'"):
        cache.write_entry("a/0", b"")
