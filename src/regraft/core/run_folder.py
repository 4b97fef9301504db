"""The folder that a command writes: claiming it, resuming the run in it, and replacing that run safely."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from regraft.core.declaring import Settings
from regraft.core.errors import RegraftError, some
from regraft.core.files import (
    HIDDEN_PREFIX,
    PathLike,
    delete_abandoned,
    read_versioned,
    write_bytes,
    write_json,
    writing_errors_named,
)
from regraft.core.folders import commit, content_names, locked
from regraft.core.migration import RUN_FORMAT, migrated_run
from regraft.core.processes import on_first_process

RUN = "run.json"
METRICS = "metrics.jsonl"
CHECKPOINTS = "checkpoints"
SNAPSHOTS = "snapshots"
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
DIAGNOSIS = "diagnosis.json"
REPORT = "report.html"
DOUBTS = "doubts.csv"
PLAN = "plan.json"
LEARNT = "learnt.npz"
STAGING = f"{HIDDEN_PREFIX}new"  # where --overwrite works, until the new result is complete
FREE_TO_CHANGE = {"device", "compile", "checkpoint_seconds", "accumulate", "time"}

# What each command writes, as regular expressions. regraft never deletes or replaces any other file.
_TRAINING_FILES = (RUN, CONFIG, WEIGHTS, REPORT, METRICS, rf"{CHECKPOINTS}/step-\d{{9,}}\.pt")
_FILES_OF = {
    "fit": (*_TRAINING_FILES, DOUBTS, LEARNT),
    "update": (*_TRAINING_FILES, DOUBTS, LEARNT),
    "distill": (*_TRAINING_FILES, PLAN),
    "pretrain": (*_TRAINING_FILES, rf"{SNAPSHOTS}/epoch-\d{{4,}}/({CONFIG}|{WEIGHTS})"),
    "diagnose": (RUN, DIAGNOSIS, REPORT),
}
_INPUTS_IN_WORDS = {"unlabelled": "the --unlabelled images", "class_weight": "the class weights"}
_EDITABLE = (DOUBTS,)  # users correct these in place, and their corrections are not regraft's to replace


class RunFolder:
    """A command's `--out`, as `claimed_run` yields it.

    Call `begin`, and then write every result under `path`. That is `out` itself, unless the run replaces another.
    In messages and reports, name `out`.
    """

    def __init__(
        self, out: PathLike, resume: bool = False, overwrite: bool = False, inputs: Iterable[object] = ()
    ) -> None:
        self.out = self.path = Path(out).expanduser()
        self.resume = resume
        self.overwrite = overwrite
        self._input_names = [os.fspath(each) for each in inputs if isinstance(each, str | os.PathLike)]
        self._lock = ExitStack()
        self._is_locked = False

    def begin(self, command: str, settings: Settings, **inputs: str) -> None:
        """Record the run, or if it is resumed, check that it is the same one. `inputs` are fingerprints of its data."""
        record = {"format": RUN_FORMAT, "command": command, "settings": _as_json(settings), "inputs": inputs}
        self.path = on_first_process(lambda: self._begin(record, defaults=_as_json(type(settings)())))

    def resumed_input(self, name: str) -> str | None:
        """Return one of the fingerprints that the run began with, or None unless it is being resumed."""
        if not self.resume:
            return None
        return on_first_process(
            lambda: _read_record(self.path)["inputs"].get(name) if (self.path / RUN).exists() else None
        )

    def write_metrics(self, history: list[dict[str, float]]) -> None:
        write_bytes(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in history).encode())

    def _claim_if_it_exists(self) -> Path:
        """A new folder is claimed only by `begin`: inside the data's folder, it could be taken for a class."""
        if self.resume and self.overwrite and not os.path.exists(self.out / STAGING):
            raise RegraftError("--resume continues a run, and --overwrite replaces it. Give only one of them.")
        check_writable(self.out)
        return self._claim() if self.out.exists() else self.out

    def _claim(self) -> Path:
        """Lock the folder, check that it may be written, and return where to work."""
        self._lock.enter_context(locked(self.out))
        self._is_locked = True
        staging = self.out / STAGING
        names = content_names(self.out)
        if names and RUN not in names:
            raise RegraftError(f"{self.out} holds other files ({some(names, 3)}). Choose a new or empty --out.")
        if names and not (self.resume or self.overwrite):
            unfinished = "continue it with --resume, " if REPORT not in names or staging.exists() else ""
            raise RegraftError(
                f"{self.out} already holds a run. Choose another --out, {unfinished}or replace it with --overwrite."
            )
        if not names:
            return self.out
        self._check_inputs_survive()
        self._check_nothing_was_edited()
        if self.overwrite:  # made now, so that a run that is stopped before it begins can be resumed too
            with writing_errors_named(self.out):
                staging.mkdir(exist_ok=True)
        return staging if staging.exists() else self.out

    def _check_inputs_survive(self) -> None:
        files = _written_files(self.out)
        at_risk = {path.parent.resolve() / path.name for path in files} | {path.parent.resolve() for path in files}
        for name in self._input_names:
            for spelling in (name, name.partition("=")[2]):  # an encoder may be named as in resnet50=FILE
                path = Path(os.path.expanduser(spelling))
                if not (spelling and os.path.exists(path)):
                    continue
                if path.resolve() in at_risk or path.resolve().is_relative_to((self.out / STAGING).resolve()):
                    raise RegraftError(
                        f"{path} would be lost by writing to {self.out}. "
                        "Choose another --out, or copy it elsewhere and name the copy."
                    )

    def _check_nothing_was_edited(self) -> None:
        written = _read_record(self.out).get("checksums", {})
        for name, checksum in _checksums(self.out).items():
            if written.get(name, checksum) != checksum:
                raise RegraftError(
                    f"{self.out / name} has been edited, and the changes would be lost. "
                    "Move it out of that folder, or choose another --out."
                )

    def _begin(self, record: dict[str, Any], defaults: dict[str, Any]) -> Path:
        """Return the folder to work in."""
        folder = self.path if self._is_locked else self._claim()
        foreign = set(_files_of(record["command"], self.out)) - set(_written_files(self.out))
        if foreign:
            raise RegraftError(
                f"{some(sorted(foreign), 3)} would be replaced, but regraft did not write it. "
                "Move it elsewhere, or choose another --out."
            )
        if self.resume and (folder / RUN).exists():
            folder = self._run_to_resume(folder, record, defaults)
            # The resumed run writes these files anew, and could be stopped before it records their checksums.
            stored = _read_record(folder)
            if stored.pop("checksums", None):
                write_json(folder / RUN, stored)
        else:
            if folder != self.out:  # it may hold an earlier attempt
                with writing_errors_named(self.out):
                    (folder / RUN).unlink(missing_ok=True)
                    for path in folder.iterdir():  # the folder itself stays, as it tells --resume where to go on
                        (shutil.rmtree if path.is_dir() else os.unlink)(path)
            write_json(folder / RUN, record)
        for each in {folder, self.out}:
            for place in (each, each / CHECKPOINTS, each / SNAPSHOTS, *each.glob(f"{SNAPSHOTS}/epoch-*")):
                delete_abandoned(place)
        return folder

    def _run_to_resume(self, folder: Path, record: dict[str, Any], defaults: dict[str, Any]) -> Path:
        """Return the folder whose run matches: an interrupted replacement, or else the run that it was to replace."""
        differences = _differences(_read_record(folder), record, defaults)
        if not differences:
            return folder
        if not _differences(_read_record(self.out), record, defaults):
            return self.out
        raise RegraftError(
            f"Cannot resume {self.out}: {'; '.join(differences)}. "
            "Run it as before, choose another --out, or start again with --overwrite instead of --resume."
        )

    def _publish(self) -> None:
        if not (self._is_locked and (self.path / RUN).exists()):  # the command had nothing to write
            return
        checksums = _checksums(self.path)
        if checksums:
            write_json(self.path / RUN, _read_record(self.path) | {"checksums": checksums})
        if self.path != self.out:
            commit(self.path, self.out, replaced=_written_files(self.out))


@contextmanager
def claimed_run(
    out: PathLike | None, *, resume: bool = False, overwrite: bool = False, inputs: Iterable[object] = ()
) -> Iterator[RunFolder | None]:
    """Lock and yield the folder that a command writes its results to, or yield None if it has no `out`.

    With `overwrite`, the earlier result stays as it is until the block has ended without an error.
    `inputs` are what the command reads. Those among them that are paths must survive the run.
    """
    if out is None:
        yield None
        return
    run = RunFolder(out, resume, overwrite, inputs)
    with run._lock:  # only the first process takes it
        run.path = on_first_process(run._claim_if_it_exists)
        try:
            yield run
        except Exception:
            if run._is_locked:
                with suppress(OSError):  # a replacement that failed before it began leaves no trace
                    (run.out / STAGING).rmdir()
            raise
        on_first_process(run._publish)
        run.path = run.out


def check_claimable(out: PathLike, resume: bool, overwrite: bool) -> None:
    """Stop if `claimed_run` would. The folder is left as it was."""
    run = RunFolder(out, resume, overwrite)
    had_staging = os.path.exists(run.out / STAGING)
    with run._lock:
        if run._claim_if_it_exists() != run.out and not had_staging:
            (run.out / STAGING).rmdir()


def check_writable(path: Path) -> None:
    existing = next(folder for folder in (path, *path.absolute().parents) if os.path.lexists(folder))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise RegraftError(f"Cannot write to {path}: {existing} is not a writable folder. Choose another --out.")


def _as_json(settings: Settings) -> dict[str, Any]:
    """Return the settings as they read back from a file, with lists for tuples."""
    return json.loads(json.dumps(asdict(settings)))


def _read_record(folder: Path) -> dict[str, Any]:
    """Return a folder's run.json. Other programs use that name too."""
    try:
        record = read_versioned(folder / RUN, RUN_FORMAT)
    except RegraftError as error:
        raise RegraftError(f"{error} Or choose another --out.") from None
    has_parts = all(isinstance(record.get(key), dict) for key in ("settings", "inputs"))
    if not has_parts or str(record.get("command")) not in _FILES_OF:
        raise RegraftError(f"{folder} holds a {RUN} that regraft did not write. Choose a new or empty --out.")
    return migrated_run(record)


def _differences(stored: dict[str, Any], record: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """Return, in words, how a new run differs from a stored one."""
    if stored["command"] != record["command"]:
        return [f"it was written by `{stored['command']}`"]
    before = defaults | stored["settings"]  # a setting newer than the run had its default
    differences = [
        f"{name} was {before[name]} and is now {value}"
        for name, value in record["settings"].items()
        if name not in FREE_TO_CHANGE and before[name] != value
    ]
    if differences:  # the fingerprints depend on the settings, so they would only mislead
        return differences
    for name in stored["inputs"] | record["inputs"]:
        words = _INPUTS_IN_WORDS.get(name, f"the {name}")
        if stored["inputs"].get(name, "") is None:
            continue
        if name not in record["inputs"]:
            differences.append(f"it had {words}, and now has none")
        elif name not in stored["inputs"]:
            differences.append(f"it ran without {words}")
        elif stored["inputs"][name] != record["inputs"][name]:
            differences.append(f"{words} changed")
    return differences


def _paths_in(folder: Path) -> list[Path]:
    """Return the files in every place where a run writes. The user's other subfolders may be huge, and are left out."""
    patterns = ("*", f"{CHECKPOINTS}/*", f"{SNAPSHOTS}/epoch-*/*")
    return [path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()]


def _files_of(command: str, folder: Path) -> list[Path]:
    """Return the files in a folder that have the name of something that the command writes."""
    pattern = re.compile("|".join(_FILES_OF[command]))
    return [path for path in _paths_in(folder) if pattern.fullmatch(path.relative_to(folder).as_posix())]


def _written_files(folder: Path) -> list[Path]:
    """Return the files that the run in a folder has written."""
    return _files_of(_read_record(folder)["command"], folder) if (folder / RUN).exists() else []


def _checksums(folder: Path) -> dict[str, str]:
    editable = [path for path in _written_files(folder) if path.name in _EDITABLE]
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in editable}
