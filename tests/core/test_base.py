import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from killer import posix

from regraft import RegraftError
from regraft.core import cache, progress
from regraft.core.allocator import machine_memory
from regraft.core.text import canonical, natural_order, shield_cell
from regraft.core.threads import map_ahead
from regraft.data.image_set import ImageSet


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


def test_work_within_other_work_only_keeps_its_lines_coming(monkeypatch, capsys):
    clock = iter([0, 30, 40, 80])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with progress.progress("Views", 2) as advance:
        with progress.progress("Features", 100) as advance_within:
            advance_within(50)
        advance(1), advance(1)
    assert capsys.readouterr().err == "Views: 0 of 2\nViews: 2 of 2, 0:00:00 left\n"


@pytest.mark.parametrize("to_file", [False, True])
def test_no_bar_is_drawn_where_rows_are_printed(to_file, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as in a terminal
    monkeypatch.setenv("TERM", "xterm")
    reading, writing = os.pipe()
    with (
        open(reading),
        open(tmp_path / "rows.csv" if to_file else writing, "w") as out,
        progress.printing_to(out),
        progress.progress("Predicting", 2) as advance,
    ):
        advance(2)
    assert ("Predicting" in capsys.readouterr().err) == to_file


@posix
def test_the_cache_is_private_even_if_it_was_not(tmp_path, monkeypatch):
    (tmp_path / "old" / "regraft").mkdir(parents=True)
    (tmp_path / "old" / "regraft").chmod(0o755)
    for home in (tmp_path / "old", tmp_path / "new"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(home))
        assert cache.entry("key", ".pixels").parent == home / "regraft"
        assert (home / "regraft").stat().st_mode & 0o777 == 0o700


@posix
def test_another_users_folders_are_never_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(RegraftError, match="XDG_CACHE_HOME"):
        cache.cache_folder()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_machines_memory_is_what_linux_says():
    assert machine_memory() == 1024 * int(Path("/proc/meminfo").read_text().split()[1])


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
