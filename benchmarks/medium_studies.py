"""The hybrid paper's studies at the medium scale, in the order of what tells most for its cost.

The work is kept in --out, and resumes. `--record` runs nothing: it copies the finished trials to
results/studies/medium/, and writes the tables there. A later run skips those trials, on any machine.
"""

import os
import shutil
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

from common import RESULTS, arguments, hardware

from regraft.core.allocator import keep_freed_memory
from regraft.core.files import write_bytes, write_json
from regraft.research.studies.config import read_study
from regraft.research.studies.data_sets import DataSets
from regraft.research.studies.runner import write_outputs
from regraft.research.studies.schedule import take_steps, unfinished
from regraft.research.studies.tabulation import finished_results
from regraft.research.studies.trials import Trial, trials_of

RECORDED = RESULTS / "studies" / "medium"
PROBE = "byol-probe"  # scored on validation images, as choices rest on it
NAMES = (PROBE, "frozen-stages", "compact-heads", "hybrids", "activation", "weight-decay")
FROZEN_STAGES = ("layer2", "layer3", "layer4")
LEAST_GAIN = 0.05  # of an encoder's probe over a random one's, before heads are trained on it
MOST_FALL = 0.02  # of its probe from the best snapshot to the last
WAIT_SECONDS = 1


def open_trials(data_sets: dict[bool, DataSets], rate: float | None = None) -> dict[str, list[Trial]]:
    """Return each study's trials. BYOL gets that rate wherever it is not what the trial varies."""
    trials: dict[str, list[Trial]] = {name: [] for name in NAMES}
    for name in NAMES:
        for settings in read_study(name, "medium").trials:
            changed = {"lr": rate} if rate and "lr" not in settings.labels else {}
            trials[name] += trials_of(
                replace(settings, pretrain=settings.pretrain | changed), data_sets[name == PROBE], None
            )
    return trials


def chosen_rate(probes: list[Trial]) -> float | None:
    """Return the rate of the short run with the best probe, once they have all finished."""
    short = [trial for trial in probes if trial.settings.labels["run"] == "short"]
    return None if unfinished(short) else max(short, key=probe_accuracy).pretraining.lr


def probe_accuracy(trial: Trial) -> float:
    """Return the mean validation accuracy over the stages that the heads read."""
    ((_, result),) = finished_results([trial])
    return fmean(row["accuracy"] for row in result["rows"] if row["stage"] in FROZEN_STAGES)


def has_learnt(trial: Trial, probes: list[Trial]) -> bool:
    """Return whether the trial's encoder is well above a random one, and rising or level, if it is probed."""
    own = [each for each in probes if each.encoder_folder == trial.encoder_folder]
    (random,) = [each for each in probes if not each.source]
    if not own or unfinished([random, *own]):
        return not own
    accuracies = [probe_accuracy(each) for each in own]
    return accuracies[-1] >= max(probe_accuracy(random) + LEAST_GAIN, max(accuracies) - MOST_FALL)


def turn(trial: Trial) -> int:
    """Return the trial's place in the queue: each encoder with its heads, and the costliest side questions last."""
    settings = trial.settings
    if "weight_decay" in settings.labels:
        return 3
    return 2 if settings.source.plus else int(settings.pretrain["activation"] != "relu")


def is_ready(trial: Trial, probes: list[Trial], open_probes: list[Trial]) -> bool:
    """Return whether a trial may start. Heads wait for their encoder's probes, and side questions for every probe."""
    if trial in probes or not trial.settings.pretrains:
        return True
    return has_learnt(trial, probes) and not ("weight_decay" in trial.settings.labels and open_probes)


def advance(trial: Trial, device: str) -> bool:
    """Run the first part of the trial or its sweep that no other process holds, and return whether there was one.

    The hardware is noted in each result at once, so that a process that is stopped leaves none without it.
    """
    for each in unfinished([*trial.candidates, trial]):
        if take_steps(each, device):
            for _, result in finished_results([each]):
                write_json(each.result_file, result | {"hardware": hardware()})
            return True
    return False


def work_through(data: Path, work: Path, device: str, is_alone: bool) -> None:
    """Take the first free step in the queue, again and again. Any number of processes may do so."""
    keep_freed_memory()
    data_sets = {validate: DataSets(data, None, work, validate) for validate in (False, True)}
    trials_at = cache(partial(open_trials, data_sets))
    failed: set[Path] = set()
    while True:
        rate = chosen_rate(trials_at(None)[PROBE])
        trials = trials_at(rate)
        probes = trials[PROBE]
        queue = [trial for own in trials.values() for trial in unfinished(own) if trial.result_file not in failed]
        if rate is None:
            queue = [trial for trial in queue if "lr" in trial.settings.labels or not trial.settings.pretrains]
        open_probes = [trial for trial in queue if trial in probes]
        queue = [trial for trial in queue if is_ready(trial, probes, open_probes)]
        if not queue:
            return
        # Several processes end sooner if the encoders, which take longest, start first.
        for trial in sorted(queue, key=lambda trial: (not is_alone and trial not in probes, turn(trial))):
            try:
                if advance(trial, device):
                    break
            except Exception:  # one arm that fails must not cost the others their hours
                traceback.print_exc()
                failed.add(trial.result_file)
                break
        else:
            time.sleep(WAIT_SECONDS)


def record(trials: dict[str, list[Trial]], out: Path) -> None:
    (RECORDED / "trials").mkdir(parents=True, exist_ok=True)
    for name, own in trials.items():
        for done, _ in finished_results([each for trial in own for each in (*trial.candidates, trial)]):
            shutil.copy(done.result_file, RECORDED / "trials")
        if finished_results(own):
            print(write_outputs(read_study(name, "medium"), own, out / name, name == PROBE).markdown())
            shutil.copy(out / name / "table.csv", RECORDED / f"{name}.csv")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--out", type=Path, default=Path("studies/medium"), help="the folder to keep the work in")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share the trials and the device")
    parser.add_argument("--record", action="store_true", help="only record what has finished")
    given = parser.parse_args()
    work = given.out / "work"
    for path in RECORDED.glob("trials/*.json"):
        write_bytes(work / "results" / path.name, path.read_bytes())

    if not given.record:
        if given.jobs > 1:
            os.environ["OMP_NUM_THREADS"] = "1"
        with ProcessPoolExecutor(given.jobs, get_context("spawn")) as pool:
            task = partial(work_through, given.data, work, given.device, given.jobs == 1)
            for job in [pool.submit(task) for _ in range(given.jobs)]:
                job.result()

    data_sets = {validate: DataSets(given.data, None, work, validate) for validate in (False, True)}
    rate = chosen_rate(open_trials(data_sets)[PROBE])
    if rate:
        print(f"Validation images choose the rate {rate} for BYOL. setups/few-labels.toml must state it.")
    trials = open_trials(data_sets, rate)
    if given.record:
        record(trials, given.out)
    elif left := [trial for own in trials.values() for trial in unfinished(own)]:
        sys.exit("\n".join(["These failed, or their encoder has learnt too little:", *(str(t.settings) for t in left)]))


if __name__ == "__main__":
    main()
