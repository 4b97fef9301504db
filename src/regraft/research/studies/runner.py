"""`study`: a config in, a table and a figure out."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from regraft.core.errors import RegraftError, look_up
from regraft.core.files import PathLike, read_versioned, write_json
from regraft.core.processes import on_first_process
from regraft.core.progress import say, warn
from regraft.core.run_folder import check_writable
from regraft.core.text import counted
from regraft.research.studies.config import FORMAT, Study, read_study
from regraft.research.studies.costs import seconds_for
from regraft.research.studies.data_sets import DataSets
from regraft.research.studies.figure import write_curves, write_figure, write_pictures
from regraft.research.studies.schedule import part_of, run_trials, unfinished
from regraft.research.studies.table import FIGURES, StudyTable
from regraft.research.studies.tabulation import finished_results, tabulate
from regraft.research.studies.trial_settings import USERS_ENCODER
from regraft.research.studies.trials import Trial, trials_of
from regraft.train.launching import launch

_RECORD = "study.json"


@dataclass(frozen=True)
class StudyResult:
    """What `regraft.study` returns."""

    folder: Path
    estimated_seconds: float  # for the work that was left at the start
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
        scale: "smoke" (seconds), "small" (a laptop), "medium" (hours; the hybrid paper's main studies) or "paper".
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
    config = read_study(name, scale)
    _check_figures(config, name)
    out = Path(out).expanduser()
    folder = out / f"{config.name}-{scale}{'-validation' if validate else ''}"
    device = str(launch(device).device)
    on_first_process(lambda: check_writable(folder))
    data_sets = DataSets(data, on, out / "work", validate)
    users_encoder = None if encoder is None else str(encoder)
    trials = [trial for settings in config.trials for trial in trials_of(settings, data_sets, users_encoder)]
    if encoder is None and any(settings.plan.encoder == USERS_ENCODER for settings in config.trials):
        warn("Some trials compare with a checkpoint, and are left out. Name it with --encoder.")
    result_names = [trial.result_file.stem for trial in trials]
    if not (overwrite or estimate):
        on_first_process(lambda: _check_table_may_be_replaced(folder, result_names))

    left = unfinished(part_of(trials, part))
    seconds = seconds_for(left, device)
    encoders = {trial.encoder_folder for trial in left if trial.lacks_encoder}
    say(
        f"{len(left):,} of {counted(len(trials), 'trial')} to do, with {counted(len(encoders), 'encoder')} to "
        f"pretrain: roughly {timedelta(seconds=round(seconds))} here."
    )
    if estimate:
        return StudyResult(folder=folder, estimated_seconds=seconds, rows=[], table="")
    on_first_process(lambda: write_json(folder / _RECORD, {"format": FORMAT, "results": result_names}))
    run_trials(left, device, are_brief=scale == "smoke")
    table = on_first_process(lambda: write_outputs(config, trials, folder, validate))
    return StudyResult(folder=folder, estimated_seconds=seconds, rows=table.rows, table=table.markdown())


def _check_figures(config: Study, name: PathLike) -> None:
    for figure in config.layout.report:
        look_up("figure to report", figure, FIGURES)
    for row in config.published:
        for column, cell in row.items():
            if column in FIGURES and isinstance(cell, str):
                raise RegraftError(f"{name}: the published figure '{cell}' is text. Write it as a number.")


def _check_table_may_be_replaced(folder: Path, result_names: list[str]) -> None:
    """Refuse to replace a table that has trials which the study no longer has. A study may gain trials freely."""
    if (folder / _RECORD).exists():
        if not set(read_versioned(folder / _RECORD, FORMAT).get("results", ())) <= set(result_names):
            raise RegraftError(
                f"{folder} holds this study with other data or settings. Choose another --out, or replace its table "
                "with --overwrite, which keeps all encoders and results."
            )
    elif any(folder.glob("[!.]*")):
        raise RegraftError(f"{folder} holds other files. Choose another --out.")


def write_outputs(config: Study, trials: list[Trial], folder: Path, validate: bool) -> StudyTable:
    """Write the table, the figure, and any pictures and curves, from the trials that are done. Return the table."""
    results = finished_results(trials)
    layout = config.layout
    notes = [f"{layout.reproduces}."] if layout.reproduces else []
    notes.append(f"Run at the {config.scale} scale, and scored on {'validation' if validate else 'test'} images.")
    if len(results) < len(trials):
        notes.append(f"Only {len(results):,} of {len(trials):,} trials are done.")
    columns, rows = tabulate(config, results)
    title = layout.title or config.name
    table = StudyTable(title=title, note=" ".join(notes), figures=layout.report, columns=columns, rows=rows)
    table.write(folder)
    if rows:
        write_figure(folder / "figure.svg", table, layout.along)
    named_results = [(str(trial.settings), result) for trial, result in results]
    write_pictures(folder / "pictures.html", title, named_results)
    write_curves(folder, title, [(name, result["curves"]) for name, result in named_results if result.get("curves")])
    return table
