"""The one way of writing: whole files, no litter, the same permissions, and a cure that fits."""

import errno
import os
import signal
from functools import partial
from pathlib import Path

import pytest
from killer import KILLED, every_state, forks, in_another_process, posix

from regraft import RegraftError
from regraft.core.files import atomic, moved_if_free, write_bytes, write_with_description
from regraft.core.folders import written_together


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def write_pair(folder, version):
    write_with_description(folder / "m.onnx", version.encode(), folder / "m.json", {"version": version})


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    (path := tmp_path / "config.json").write_text("old")
    with pytest.raises(RegraftError, match=r"No space left.*Free some space"), atomic(path) as written:
        written.write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert texts(tmp_path) == {"config.json": "old"}


@forks
def test_the_next_write_deletes_what_a_kill_left_but_nothing_that_is_under_way(tmp_path):
    def killed():
        with atomic(tmp_path / "killed") as written:
            written.write_text("hal")
            os.kill(os.getpid(), signal.SIGKILL)

    (tmp_path / ".mine.0123abcd.partial").write_text("mine")
    with atomic(tmp_path / "slow") as slow:
        slow.write_text("slow")
        assert in_another_process(killed) == KILLED
        assert list(tmp_path.rglob("killed"))
        write_bytes(tmp_path / "next", b"next")
    assert texts(tmp_path) == {".mine.0123abcd.partial": "mine", "slow": "slow", "next": "next"}


@forks
def test_a_kill_never_leaves_a_file_beside_the_description_of_another(tmp_path):
    write_pair(tmp_path / "out", "old")
    found = set()
    for state in every_state(tmp_path / "out", partial(write_pair, tmp_path / "out", "new"), tmp_path / "states"):
        found.add(version := (state / "m.onnx").read_text())
        assert not (state / "m.json").exists() or version in (state / "m.json").read_text()
    assert found == {"old", "new"}
    assert texts(state).keys() == {"m.onnx", "m.json"}


def test_a_file_that_another_program_holds_open_is_kept_with_its_description(tmp_path, monkeypatch):
    def as_on_windows(source, target):
        raise PermissionError(errno.EACCES, "Access is denied")

    write_pair(tmp_path, "old")
    before = texts(tmp_path)
    monkeypatch.setattr(Path, "replace", as_on_windows)
    for write in (partial(write_pair, tmp_path, "new"), partial(write_bytes, tmp_path / "m.onnx", b"new")):
        with pytest.raises(RegraftError, match=r"m\.onnx.*has it open, close it"):
            write()
        assert texts(tmp_path) == before


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode):
    write_pair(tmp_path, "old")
    for path in tmp_path.iterdir():
        path.chmod(mode)
        os.utime(path, (0, 0))
    write_pair(tmp_path, "new")
    write_bytes(tmp_path / "m.json", b"newer")
    with written_together(tmp_path) as staging:
        write_bytes(staging / "m.onnx", b"newer")
    assert texts(tmp_path) == {"m.onnx": "newer", "m.json": "newer"}
    assert all(path.stat().st_mode & 0o777 == mode and path.stat().st_mtime for path in tmp_path.iterdir())


@posix
def test_what_is_new_has_the_usual_permissions(tmp_path):
    with written_together(tmp_path / "ours") as staging:
        write_bytes(staging / "file", b"")
    (tmp_path / "usual").mkdir()
    (tmp_path / "usual" / "file").touch()
    for name in (".", "file"):
        assert (tmp_path / "ours" / name).stat().st_mode == (tmp_path / "usual" / name).stat().st_mode


@pytest.mark.parametrize("has_links", [True, False])
def test_a_taken_name_is_left_alone(tmp_path, monkeypatch, has_links):
    def as_on_a_memory_card(source, target):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(os, "link", as_on_a_memory_card)
    for name in ("first", "second"):
        (tmp_path / name).write_text(name)
        assert moved_if_free(tmp_path / name, tmp_path / "photo") == (name == "first")
    assert (tmp_path / "photo").read_text() == "first"


@posix
def test_a_drive_without_locks_can_be_written(tmp_path, monkeypatch):
    def as_on_some_network_drives(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", as_on_some_network_drives)
    write_bytes(tmp_path / "file", b"new")
    assert texts(tmp_path) == {"file": "new"}
