"""From the jobs' results to a study's rows: means over the seeds, with the published figures beside them."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from regraft.base.files import read_versioned
from regraft.diagnosis.profile import threshold
from regraft.report.study_table import FIGURES, Row
from regraft.studies.config import FORMAT, Study
from regraft.studies.jobs import Job

_SEED, _MEAN = "seed", "mean"
Results = Sequence[tuple[Job, dict[str, Any]]]


def finished(jobs: Sequence[Job]) -> Results:
    return [(job, read_versioned(job.result_file, FORMAT)) for job in jobs if job.result_file.exists()]


def tabulate(study: Study, results: Results) -> tuple[list[str], list[Row]]:
    """The columns that tell the rows apart, and the rows."""
    runs = [
        job.trial.labels | row | ({"epoch": job.epoch} if job.encoder_folder else {}) | _turning_point(job, results)
        for job, result in results
        for row in result["rows"]
    ]
    columns = [name for job, _ in results for name in job.trial.labels if name != _SEED]
    columns = list(dict.fromkeys(columns + ["stage"] * any("stage" in run for run in runs)))
    report, averaged = study.layout.report, study.layout.averaged
    if averaged in columns:
        others = [name for name in (*columns, _SEED) if name != averaged]
        runs += [
            labels | {averaged: _MEAN} | {name: fmean(own) for name in report if (own := _values(group, name))}
            for labels, group in _grouped(runs, others)
        ]
    rows = []
    for labels, group in _grouped(runs, columns):
        row, published = labels | {"runs": len(group)}, _published(study, labels)
        for name in report:
            values = _values(group, name)
            row[name] = fmean(values) if values else None
            row[f"{name}_sd"] = stdev(values) if len(values) > 1 else None
            row[f"{name}_paper"] = published.get(name)
        rows.append(row)
    return columns, rows


def _values(runs: Sequence[Row], name: str) -> list[float]:
    return [run[name] for run in runs if run.get(name) is not None]


def _grouped(runs: Sequence[Row], columns: Sequence[str]) -> list[tuple[Row, list[Row]]]:
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run.get(name) for name in columns)].append(run)
    return [(dict(zip(columns, key, strict=True)), group) for key, group in groups.items()]


def _turning_point(job: Job, results: Results) -> dict[str, float]:
    """Theory 1's threshold, from this snapshot and the run's earlier ones."""
    if not job.trial.plan.snapshot:
        return {}
    earlier = {
        other.epoch: result["rows"][-1]
        for other, result in results
        if (other.encoder_folder, other.train) == (job.encoder_folder, job.train) and other.epoch <= job.epoch
    }
    return threshold([earlier[epoch] for epoch in sorted(earlier)])


def _published(study: Study, labels: Row) -> dict[str, float]:
    """The figures of every published row whose labels this row has. Papers print shares in percent."""
    found = {}
    for row in study.published:
        stated = {name: value for name, value in row.items() if name not in FIGURES}
        if all(str(labels.get(name)).casefold() == str(value).casefold() for name, value in stated.items()):
            for name in row.keys() - stated.keys():
                found[name] = float(row[name]) / (100 if FIGURES[name].is_share else 1)
    return found
