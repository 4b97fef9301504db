"""The folder that a command writes: claiming it, and telling a resumed run from a different one."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from regraft.base.errors import RegraftError, some
from regraft.base.files import PARTIAL, PathLike, read_versioned, write_bytes, write_json
from regraft.base.settings import Settings
from regraft.runtime.processes import on_first_process

FORMAT = 1
RUN, METRICS, CHECKPOINTS, SNAPSHOTS = "run.json", "metrics.jsonl", "checkpoints", "snapshots"
CONFIG, WEIGHTS, DIAGNOSIS, REPORT = "config.json", "model.safetensors", "diagnosis.json", "report.html"
DOUBTS = "doubts.csv"
_RESULTS = (DOUBTS, CONFIG, WEIGHTS, DIAGNOSIS, REPORT, METRICS, CHECKPOINTS, SNAPSHOTS)
FREE_TO_CHANGE = {"device", "compile", "checkpoint_seconds", "accumulate", "time"}


def check_writable(path: Path) -> None:
    existing = next(folder for folder in (path, *path.absolute().parents) if os.path.lexists(folder))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise RegraftError(f"Cannot write to {path}: {existing} is not a writable folder. Choose another --out.")


class RunFolder:
    """Making one checks at once that the folder may be written. Nothing in it changes before `begin`."""

    def __init__(self, path: PathLike, resume: bool = False, overwrite: bool = False) -> None:
        if resume and overwrite:
            raise RegraftError("--resume continues a run, and --overwrite replaces it. Give only one of them.")
        self.path, self.resume, self.overwrite = Path(path).expanduser(), resume, overwrite
        on_first_process(self._check)

    def _check(self) -> None:
        check_writable(self.path)
        names = [path.name for path in self.path.glob("*") if not path.name.endswith((PARTIAL, ".DS_Store"))]
        if names and RUN not in names:
            raise RegraftError(f"{self.path} holds other files ({some(names, 3)}). Choose a new or empty --out.")
        if names and not (self.resume or self.overwrite):
            unfinished = "" if REPORT in names else "continue it with --resume, "
            raise RegraftError(
                f"{self.path} already holds a run. Choose another --out, {unfinished}or replace it with --overwrite."
            )
        if names:  # somebody else's run.json does not make the folder ours to clear
            read_versioned(self.path / RUN, FORMAT)

    def protect(self, *sources: str) -> None:
        """Refuse to replace a folder that the run also reads from."""
        for source in sources:
            if os.path.exists(source) and Path(source).resolve().is_relative_to(self.path.resolve()):
                raise RegraftError(f"{source} would be lost by writing to {self.path}. Choose another --out.")

    def begin(self, command: str, settings: Settings, **inputs: str) -> None:
        """`inputs` are fingerprints of what the run reads."""
        record = {"format": FORMAT, "command": command, "settings": asdict(settings), "inputs": inputs}
        on_first_process(lambda: self._begin(json.loads(json.dumps(record)), asdict(type(settings)())))

    def _begin(self, record: dict[str, Any], defaults: dict[str, Any]) -> None:
        for partial in self.path.glob(f"**/.*{PARTIAL}"):
            partial.unlink()
        if self.resume and (self.path / RUN).exists():
            self._compare(read_versioned(self.path / RUN, FORMAT), record, json.loads(json.dumps(defaults)))
            return
        for path in (self.path / name for name in _RESULTS):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        write_json(self.path / RUN, record)

    def _compare(self, stored: dict[str, Any], record: dict[str, Any], defaults: dict[str, Any]) -> None:
        before = defaults | stored.get("settings", {})  # a setting newer than the run had its default
        differences = [
            f"{name} was {before[name]} and is now {value}"
            for name, value in record["settings"].items()
            if name not in FREE_TO_CHANGE and before[name] != value
        ] or [f"the {name} changed" for name, mark in record["inputs"].items() if stored["inputs"].get(name) != mark]
        if stored.get("command") != record["command"]:
            differences = [f"it was written by `{stored.get('command')}`"]
        if differences:
            raise RegraftError(
                f"Cannot resume {self.path}: {'; '.join(differences)}. Run it as before, or choose another --out."
            )

    def write_metrics(self, history: list[dict[str, float]]) -> None:
        write_bytes(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in history).encode())


@contextmanager
def claimed_run(
    out: PathLike | None, *, resume: bool = False, overwrite: bool = False, inputs: Iterable[object] = ()
) -> Iterator[RunFolder | None]:
    """Yield the folder that a command writes its results to, or None if it has no `out`.

    `inputs` are what the command reads. Those among them that are paths must survive the run.
    """
    if out is None:
        yield None
        return
    run = RunFolder(out, resume, overwrite)
    run.protect(*(os.fspath(each) for each in inputs if isinstance(each, str | os.PathLike)))
    yield run
