"""`study`: a config in, a table and a figure out."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from regraft.base.errors import RegraftError, look_up
from regraft.base.files import PathLike, read_versioned, write_json
from regraft.base.progress import say, warn
from regraft.base.text import counted
from regraft.report.study_figure import write_figure
from regraft.report.study_pictures import write_pictures
from regraft.report.study_table import FIGURES, StudyTable
from regraft.runtime.processes import launch, on_first_process
from regraft.studies.config import FORMAT, Study, read_study
from regraft.studies.costs import seconds_for
from regraft.studies.data_sets import DataSets
from regraft.studies.jobs import Job, jobs_of
from regraft.studies.schedule import part_of, unfinished, work_through
from regraft.studies.tabulation import finished, tabulate
from regraft.studies.trial import GIVEN
from regraft.train.run_folder import check_writable

_RECORD = "study.json"


@dataclass(frozen=True)
class StudyResult:
    folder: Path
    estimated_seconds: float  # of the work that was left at the start
    rows: list[dict[str, Any]]  # as in table.csv
    table: str  # in Markdown


def study(
    name: PathLike,
    *,
    scale: str = "small",
    data: PathLike | None = None,
    on: PathLike | None = None,
    encoder: PathLike | None = None,
    out: PathLike = "studies",
    part: str = "1/1",
    validate: bool = False,
    estimate: bool = False,
    overwrite: bool = False,
    device: str = "auto",
) -> StudyResult:
    """Run one of the papers' experiments, or your own, from where it stopped.

    Args:
        name: A study that `regraft study --list` names, or a TOML file.
        scale: "smoke" (seconds), "small" (a laptop) or "paper".
        data: A folder that holds the study's data sets, or your own images in their place.
        on: The domains or COCO scenes to transfer to.
        encoder: The checkpoint that some studies compare with.
        out: The folder of all studies.
        part: This machine's part of the work, such as "2/3".
        validate: Score on held-out training images, and not on the test images.
        estimate: Only say how long the work would take.
        overwrite: Replace a table that other data or settings gave.
        device: Where to run.

    Returns:
        A `StudyResult` with the `folder`, the `rows` of table.csv, the `table` in Markdown, and `estimated_seconds`.

    Raises:
        RegraftError: The study or its data cannot be read.

    >>> import regraft
    >>> result = regraft.study("mixtureness", scale="smoke")
    >>> 0 < result.rows[0]["mixtureness"] <= 1
    True
    """
    chosen, out = read_study(name, scale), Path(out).expanduser()
    _check_figures(chosen, name)
    device = str(launch(device).device)
    folder = out / f"{chosen.name}-{scale}{'-validation' * validate}"
    on_first_process(lambda: check_writable(folder))
    data_sets, given = DataSets(data, on, out / "work", validate), None if encoder is None else str(encoder)
    jobs = [job for trial in chosen.trials for job in jobs_of(trial, data_sets, given)]
    if given is None and any(trial.plan.encoder == GIVEN for trial in chosen.trials):
        warn("Some trials compare with a checkpoint, and are left out. Name it with --encoder.")
    record = {"format": FORMAT, "results": [job.result_file.stem for job in jobs]}
    if not (overwrite or estimate):
        on_first_process(lambda: _check_same(folder, record["results"]))

    left = unfinished(part_of(jobs, part))
    seconds, encoders = seconds_for(left, device), {job.encoder_folder for job in left if job.lacks_encoder}
    say(
        f"{len(left):,} of {counted(len(jobs), 'trial')} to do, with {counted(len(encoders), 'encoder')} to pretrain: "
        f"roughly {timedelta(seconds=round(seconds))} here."
    )
    if estimate:
        return StudyResult(folder, seconds, [], "")
    on_first_process(lambda: write_json(folder / _RECORD, record))
    work_through(left, device)
    table = on_first_process(lambda: _write(chosen, jobs, folder, validate))
    return StudyResult(folder, seconds, table.rows, table.markdown())


def _check_figures(chosen: Study, name: PathLike) -> None:
    for figure in chosen.layout.report:
        look_up("figure to report", figure, FIGURES)
    for row in chosen.published:
        if text := [cell for column, cell in row.items() if column in FIGURES and isinstance(cell, str)]:
            raise RegraftError(f"{name}: the published figure '{text[0]}' is text. Write it as a number.")


def _check_same(folder: Path, results: Any) -> None:
    """A study may grow. One that drops trials would replace their table."""
    if (folder / _RECORD).exists():
        if not set(read_versioned(folder / _RECORD, FORMAT).get("results", ())) <= set(results):
            raise RegraftError(
                f"{folder} holds this study with other data or settings. Choose another --out, or replace its table "
                "with --overwrite, which keeps all encoders and results."
            )
    elif any(folder.glob("[!.]*")):
        raise RegraftError(f"{folder} holds other files. Choose another --out.")


def _write(chosen: Study, jobs: list[Job], folder: Path, validate: bool) -> StudyTable:
    results, layout = finished(jobs), chosen.layout
    notes = [f"{layout.reproduces}."] * bool(layout.reproduces)
    notes.append(f"Run at the {chosen.scale} scale, and scored on {'validation' if validate else 'test'} images.")
    if len(results) < len(jobs):
        notes.append(f"Only {len(results):,} of {len(jobs):,} trials are done.")
    table = StudyTable(layout.title or chosen.name, " ".join(notes), layout.report, *tabulate(chosen, results))
    table.write(folder)
    if table.rows:
        write_figure(folder / "figure.svg", table, layout.along)
    write_pictures(folder / "pictures.html", table.title, [(str(job.trial), result) for job, result in results])
    return table
