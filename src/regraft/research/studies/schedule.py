"""Running trials. Any number of processes may do so in one folder, as each takes only what no other has locked."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from regraft.core.errors import RegraftError
from regraft.core.files import read_versioned, write_json
from regraft.core.processes import broadcast, on_first_process
from regraft.core.progress import say
from regraft.core.run_folder import CONFIG
from regraft.research.pretraining import pretrain, pretrain_briefly
from regraft.research.studies.config import FORMAT
from regraft.research.studies.evaluators import EVALUATORS, delete_model
from regraft.research.studies.trial_settings import described
from regraft.research.studies.trials import Trial

_WAIT_SECONDS = 0.5


def part_of(trials: Sequence[Trial], part: str) -> list[Trial]:
    """Return the trials of one part, such as `2/3`. Those that share an encoder or a sweep are in the same part."""
    number, _, count = part.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise RegraftError(f"--part is '{part}'. Write which part of how many, as in 2/3.")

    def shared_work(trial: Trial) -> Path:
        return trial.encoder_folder or (trial.candidates[0] if trial.candidates else trial).result_file

    groups = list(dict.fromkeys(map(shared_work, trials)))
    own_groups = set(groups[int(number) - 1 :: int(count)])
    return [trial for trial in trials if shared_work(trial) in own_groups]


def unfinished(trials: Sequence[Trial]) -> list[Trial]:
    missing = broadcast([not trial.result_file.exists() for trial in trials])
    return [trial for trial, is_missing in zip(trials, missing, strict=True) if is_missing]


def run_trials(trials: Sequence[Trial], device: str, are_brief: bool) -> None:
    """Return once every trial has a result, from this process or from another.

    Brief trials, those of the smoke scale, pretrain without checkpoints and without a report.
    """
    has_waited = False
    while left := unfinished(trials):
        for trial in left:
            take_steps(trial, device, are_brief)
        if len(unfinished(trials)) == len(left):
            if not has_waited:
                say("Waiting for another process, which holds the rest of the work.")
            has_waited = True
            time.sleep(_WAIT_SECONDS)


def take_steps(trial: Trial, device: str, is_brief: bool = False) -> bool:
    """Do those steps of a trial that neither are in another process's hands nor wait for such a step.

    Return whether there were any.
    """
    folder = trial.encoder_folder
    taken = [_run_once(folder, folder / CONFIG, partial(_pretrain, trial, device, is_brief))] if folder else []
    if broadcast(trial.lacks_encoder):
        return False
    for candidate in unfinished(trial.candidates):
        taken.append(_run_once(candidate.result_file, candidate.result_file, partial(_evaluate, candidate, device)))
    if not unfinished(trial.candidates):
        taken.append(_run_once(trial.result_file, trial.result_file, partial(_evaluate, trial, device)))
    return any(taken)


def _run_once(target: Path, last_file: Path, work: Callable[[], None]) -> bool:
    """Do the work that makes `target`, unless another process is doing it or the `last_file` of it exists.

    Return whether this process did it.
    """
    with _claimed(target) as is_ours:
        is_due = is_ours and not broadcast(last_file.exists())
        if is_due:
            work()
    return is_due


@contextmanager
def _claimed(target: Path) -> Iterator[bool]:
    """Yield whether this process got the lock. The system frees that of a dead process, so its work is taken over."""
    lock = FileLock(target.parent.parent / "locks" / target.stem, timeout=0)

    def claim() -> bool:
        with suppress(Timeout):
            lock.acquire()
        return lock.is_locked

    try:
        yield on_first_process(claim)
    finally:
        lock.release()


def _pretrain(trial: Trial, device: str, is_brief: bool) -> None:
    assert trial.source and trial.encoder_folder
    say(f"Pretraining for: {trial.settings}.")
    settings: dict[str, Any] = trial.settings.pretrain | {"device": device}
    if is_brief:
        pretrain_briefly(trial.source.images, trial.encoder_folder, settings)
    else:
        pretrain(trial.source.images, out=trial.encoder_folder, resume=True, **settings)


def _evaluate(trial: Trial, device: str) -> None:
    say(f"Evaluating: {trial.settings}.")
    best = on_first_process(lambda: _best_of_sweep(trial))
    tuned = trial.with_evaluation(best) if best else trial
    result = {"format": FORMAT, **EVALUATORS[trial.settings.plan.judge](tuned, device)}
    if best:
        result["chosen"] = described(best)
    on_first_process(lambda: write_json(trial.result_file, result))
    delete_model(tuned)


def _best_of_sweep(trial: Trial) -> dict[str, Any]:
    """Return the point of the sweep with the highest validation accuracy, if there is a sweep. The loss breaks ties."""
    if not trial.candidates:
        return {}
    rows = [read_versioned(candidate.result_file, FORMAT)["rows"][0] for candidate in trial.candidates]
    best = min(range(len(rows)), key=lambda index: (-rows[index]["accuracy"], rows[index]["loss"]))
    return trial.settings.sweep[best]
