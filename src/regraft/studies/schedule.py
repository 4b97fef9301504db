"""Working through jobs. Any number of processes may do so in one folder: each takes what no other holds."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from regraft.base.errors import RegraftError
from regraft.base.files import write_json
from regraft.base.progress import say
from regraft.commands.pretrain import pretrain
from regraft.runtime.processes import broadcast, on_first_process
from regraft.studies.config import FORMAT
from regraft.studies.evaluators import EVALUATORS, tidy
from regraft.studies.jobs import Job
from regraft.train.run_folder import REPORT

_WAIT_SECONDS = 2


def part_of(jobs: Sequence[Job], part: str) -> list[Job]:
    """The jobs of, say, `2/3`. Those that share an encoder stay together."""
    number, _, count = part.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise RegraftError(f"--part is '{part}'. Write which part of how many, as in 2/3.")
    groups = list(dict.fromkeys(job.encoder_folder or job.result_file for job in jobs))
    ours = set(groups[int(number) - 1 :: int(count)])
    return [job for job in jobs if (job.encoder_folder or job.result_file) in ours]


def unfinished(jobs: Sequence[Job]) -> list[Job]:
    missing = broadcast([not job.result_file.exists() for job in jobs])
    return [job for job, is_missing in zip(jobs, missing, strict=True) if is_missing]


def work_through(jobs: Sequence[Job], device: str) -> None:
    has_waited = False
    while left := unfinished(jobs):
        for job in left:
            if job.encoder_folder:
                _once(job.encoder_folder, job.encoder_folder / REPORT, partial(_pretrain, job, device))
            if not broadcast(job.lacks_encoder):
                _once(job.result_file, job.result_file, partial(_judge, job, device))
        if len(unfinished(jobs)) == len(left):
            if not has_waited:
                say("Waiting for another process, which holds the rest of the work.")
            has_waited = True
            time.sleep(_WAIT_SECONDS)


def _once(target: Path, sign_of_done: Path, work: Callable[[], None]) -> None:
    with _claimed(target) as is_ours:
        if is_ours and not broadcast(sign_of_done.exists()):
            work()


@contextmanager
def _claimed(target: Path) -> Iterator[bool]:
    """The system frees the lock of a process that dies, so its work is taken up again."""
    lock = FileLock(target.parent.parent / "locks" / target.stem, timeout=0)

    def claim() -> bool:
        with suppress(Timeout):
            lock.acquire()
        return lock.is_locked

    try:
        yield on_first_process(claim)
    finally:
        lock.release()


def _pretrain(job: Job, device: str) -> None:
    assert job.source and job.encoder_folder
    say(f"Pretraining for: {job.trial}.")
    settings: dict[str, Any] = job.trial.pretrain | {"device": device}
    pretrain(job.source.images, out=job.encoder_folder, resume=True, **settings)


def _judge(job: Job, device: str) -> None:
    say(f"Judging: {job.trial}.")
    result = {"format": FORMAT, **EVALUATORS[job.trial.plan.judge](job, device)}
    on_first_process(lambda: write_json(job.result_file, result))
    tidy(job)
