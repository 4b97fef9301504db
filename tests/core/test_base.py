import errno
import os
import threading
import time
from types import SimpleNamespace

import pytest

from regraft import RegraftError
from regraft.core import cache, progress
from regraft.core.files import atomic
from regraft.core.text import canonical, natural_order, shield_cell
from regraft.core.threads import map_ahead
from regraft.data.image_set import ImageSet


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    (path := tmp_path / "config.json").write_text("old")
    with pytest.raises(RegraftError, match="No space left"), atomic(path) as partial:
        partial.write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_full_cache_drops_its_oldest_entries_but_none_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name, days in (("oldest", 9), ("old", 5), ("today", 0)):
        (path := cache.cache_folder() / name).write_bytes(b"x" * 10)
        os.utime(path, (time.time() - days * 86400,) * 2)
    for kept_bytes, expected in ((25, {"old", "today"}), (0, {"today"})):
        monkeypatch.setattr(cache, "KEPT_BYTES", kept_bytes)
        cache.entry("new", ".pixels")
        assert {path.name for path in cache.cache_folder().iterdir()} == expected


def test_features_past_the_free_disk_are_refused_first():
    with pytest.raises(RegraftError, match=r"would take 4000000\.0 GB.*XDG_CACHE_HOME"):
        cache.scratch_array((10**9, 10**6), "float32")


def test_too_many_images_are_refused():
    with pytest.raises(RegraftError, match="50,000,001 images; the limit is 50,000,000"):
        ImageSet.of("here", range(50_000_001), [])


def test_a_log_gets_the_time_left(monkeypatch, capsys):
    clock = iter([0, 5, 30])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with progress.progress("Training", 100, done=40) as advance:
        advance(5), advance(5)
    assert capsys.readouterr() == ("", "Training: 50 of 100, 0:02:30 left\n")


def test_a_report_collects_its_own_workers_warnings_and_no_other_threads():
    with progress.collected_warnings() as warnings:
        list(map_ahead(progress.warn, ["ours"], threads=1))
        other = threading.Thread(target=progress.warn, args=["theirs"])
        other.start()
        other.join()
    assert warnings == ["ours"]


def test_text():
    assert sorted(["b10", "B2", "a", "b02x"], key=natural_order) == ["a", "B2", "b02x", "b10"]
    assert canonical(b"caf\xe9".decode(errors="surrogateescape")) == "caf\\xe9"
    assert [shield_cell(cell) for cell in ("=A1", "@x", "-1", "-1+A1", "a=b")] == ["'=A1", "'@x", "-1", "'-1+A1", "a=b"]
