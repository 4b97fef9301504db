"""The hybrid paper's studies at the medium scale, in the order of what tells most for its cost.

The work is kept in --out, and resumes. `--record` runs nothing: it copies the finished trials to
results/studies/medium/, and writes the tables there. A later run skips those trials, on any machine.
"""

import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from common import RESULTS, arguments, hardware

from regraft.core.allocator import keep_freed_memory
from regraft.core.files import write_bytes, write_json
from regraft.research.studies.config import read_study
from regraft.research.studies.data_sets import DataSets
from regraft.research.studies.runner import write_outputs
from regraft.research.studies.schedule import run_trials, unfinished
from regraft.research.studies.tabulation import finished_results
from regraft.research.studies.trials import Trial, trials_of

RECORDED = RESULTS / "studies" / "medium"
PROBE = "byol-probe"  # scored on validation images, as choices rest on it
NAMES = (PROBE, "frozen-stages", "compact-heads", "hybrids", "activation", "weight-decay")
FROZEN_STAGES = ("layer2", "layer3", "layer4")
LEAST_GAIN = 0.05  # of an encoder's probe over a random one's, before heads are trained on it
MOST_FALL = 0.02  # of its probe from the best snapshot to the last


def open_trials(data: Path, work: Path, rate: float | None = None) -> dict[str, list[Trial]]:
    """Return each study's trials. BYOL gets that rate wherever it is not what the trial varies."""
    data_sets = {validate: DataSets(data, None, work, validate) for validate in (False, True)}
    trials: dict[str, list[Trial]] = {name: [] for name in NAMES}
    for name in NAMES:
        for settings in read_study(name, "medium").trials:
            changed = {"lr": rate} if rate and "lr" not in settings.labels else {}
            trials[name] += trials_of(
                replace(settings, pretrain=settings.pretrain | changed), data_sets[name == PROBE], None
            )
    return trials


def probe_accuracy(trial: Trial) -> float:
    """Return the mean validation accuracy over the stages that the heads read."""
    ((_, result),) = finished_results([trial])
    return fmean(row["accuracy"] for row in result["rows"] if row["stage"] in FROZEN_STAGES)


def has_learnt(trial: Trial, probes: list[Trial]) -> bool:
    """Return whether the trial's encoder is well above a random one, and rising or level, if it is probed."""
    own = [probe_accuracy(each) for each in probes if each.source and each.encoder_folder == trial.encoder_folder]
    (random,) = [probe_accuracy(each) for each in probes if not each.source]
    return not own or own[-1] >= max(random + LEAST_GAIN, max(own) - MOST_FALL)


def turn(trial: Trial) -> int:
    """Return the trial's place in the queue: each encoder with its heads, and the costliest side questions last."""
    settings = trial.settings
    has_thousands_of_tokens = not settings.pretrains and settings.labels.get("head") == "cct-2/3x1"
    if has_thousands_of_tokens or "weight_decay" in settings.labels:
        return 3
    return 2 if settings.source.plus else int(settings.pretrain["activation"] != "relu")


def run(trials: list[Trial], device: str) -> None:
    """Run the trials, and note beside each new result what it was measured on."""
    for trial in trials:
        new = unfinished([*trial.candidates, trial])
        run_trials([trial], device, are_brief=False)
        for each, result in finished_results(new):
            write_json(each.result_file, result | {"hardware": hardware()})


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
    parser.add_argument("--record", action="store_true", help="only record what has finished")
    given = parser.parse_args()
    keep_freed_memory()
    work = given.out / "work"
    for path in RECORDED.glob("trials/*.json"):
        write_bytes(work / "results" / path.name, path.read_bytes())

    trials = open_trials(given.data, work)
    short = [trial for trial in trials[PROBE] if trial.settings.labels["run"] == "short"]
    if not given.record:
        run([trial for trial in trials[PROBE] if "snapshot" not in trial.settings.labels], given.device)
    if not unfinished(short):
        rate = max(short, key=probe_accuracy).pretraining.lr
        print(f"Validation images choose the rate {rate} for BYOL. setups/few-labels.toml must state it.", flush=True)
        trials = open_trials(given.data, work, rate)
    if given.record:
        record(trials, given.out)
        return
    for trial in sorted((trial for own in trials.values() for trial in own), key=turn):
        if trial in trials[PROBE] or has_learnt(trial, trials[PROBE]):
            run([trial], given.device)
        else:
            print(f"Left out, as its encoder has learnt too little: {trial.settings}.", flush=True)


if __name__ == "__main__":
    main()
