"""From the trials' results to a study's rows: means over the seeds, with the published figures beside them."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from regraft.core.files import read_versioned
from regraft.research.diagnosis.profile import threshold
from regraft.research.studies.config import FORMAT, Layout, Study
from regraft.research.studies.table import CHOSEN, FIGURES, Row
from regraft.research.studies.trials import Trial

Results = Sequence[tuple[Trial, dict[str, Any]]]


def finished_results(trials: Sequence[Trial]) -> Results:
    return [(trial, read_versioned(trial.result_file, FORMAT)) for trial in trials if trial.result_file.exists()]


def tabulate(study: Study, results: Results) -> tuple[list[str], list[Row]]:
    """Return the columns that tell the rows apart, and the rows. Runs that differ only in a seed make one row."""
    thresholds = _thresholds(results)
    runs = []
    for trial, result in results:
        shared: Row = {CHOSEN: result.get(CHOSEN), **thresholds.get(trial, {})}
        if trial.encoder_folder:
            shared["epoch"] = trial.epoch
        runs += [trial.settings.labels | row | shared for row in result["rows"]]
    columns = [name for trial, _ in results for name in trial.settings.labels if name != "seed"]
    if any("stage" in run for run in runs):
        columns.append("stage")
    columns = list(dict.fromkeys(columns))
    if study.layout.averaged in columns:
        runs += _means(runs, columns, study.layout)

    rows = []
    has_sweep = any(run.get(CHOSEN) for run in runs)
    for labels, group in _grouped(runs, columns):
        row = labels | {"runs": len(group)}
        if has_sweep:
            row[CHOSEN] = "; ".join(dict.fromkeys(_values(group, CHOSEN)))
        published = _published_figures(study, labels)
        for name in study.layout.report:
            values = _values(group, name)
            row[name] = fmean(values) if values else None
            row[f"{name}_sd"] = stdev(values) if len(values) > 1 else None
            row[f"{name}_paper"] = published.get(name)
        rows.append(row)
    return columns, rows


def _means(runs: Sequence[Row], columns: Sequence[str], layout: Layout) -> list[Row]:
    """Return, for each seed, a run with the means over the column `layout.averaged`."""
    left_out = {name.casefold() for name in layout.not_averaged}
    counted = [run for run in runs if str(run.get(layout.averaged)).casefold() not in left_out]
    means = []
    for labels, group in _grouped(counted, [name for name in (*columns, "seed") if name != layout.averaged]):
        figures = {name: fmean(_values(group, name)) for name in layout.report if _values(group, name)}
        means.append(labels | {layout.averaged: "mean"} | figures)
    return means


def _values(runs: Sequence[Row], name: str) -> list[Any]:
    return [run[name] for run in runs if run.get(name) is not None]


def _grouped(runs: Sequence[Row], columns: Sequence[str]) -> list[tuple[Row, list[Row]]]:
    """Return each combination of values in the columns, with the runs that have it."""
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run.get(name) for name in columns)].append(run)
    return [(dict(zip(columns, key, strict=True)), group) for key, group in groups.items()]


def _thresholds(results: Results) -> dict[Trial, dict[str, float]]:
    """Return the threshold of the projector paper's theory 1 for each snapshot, from its run's history up to there."""

    def run_of(trial: Trial) -> object:
        return trial.encoder_folder, trial.train and trial.train.fingerprint

    histories: dict[object, dict[int, Row]] = defaultdict(dict)
    for trial, result in results:
        if trial.encoder_folder:
            histories[run_of(trial)][trial.epoch] = result["rows"][-1]
    thresholds = {}
    for trial, _ in results:
        if trial.settings.plan.snapshot:
            history = histories[run_of(trial)]
            thresholds[trial] = threshold([history[epoch] for epoch in sorted(history) if epoch <= trial.epoch])
    return thresholds


def _published_figures(study: Study, labels: Row) -> dict[str, float]:
    """Return the figures of every published row that has these labels. Shares are turned from percent to 0 to 1."""
    figures = {}
    for row in study.published:
        row_labels = {name: value for name, value in row.items() if name not in FIGURES}
        if all(str(labels.get(name)).casefold() == str(value).casefold() for name, value in row_labels.items()):
            for name in row.keys() - row_labels.keys():
                figures[name] = float(row[name]) / (100 if FIGURES[name].is_share else 1)
    return figures
