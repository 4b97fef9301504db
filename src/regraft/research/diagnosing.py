"""`diagnose`: which encoder and stage transfer to some data, and why."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

from regraft.core.errors import RegraftError, look_up
from regraft.core.files import PathLike, write_json
from regraft.core.keywords import DiagnoseKeywords
from regraft.core.processes import on_first_process
from regraft.core.progress import collected_warnings, say
from regraft.core.run_folder import DIAGNOSIS, REPORT, claimed_run
from regraft.core.settings import DiagnoseSettings, FitSettings
from regraft.data.sources import Data, open_splits, training_split
from regraft.data.tables.columns import Columns
from regraft.research.diagnosis.channels import Channels
from regraft.research.diagnosis.examination import Examiner, ranked, recommendation
from regraft.research.diagnosis.page import write_diagnose_page
from regraft.research.diagnosis.profile import feature_maps
from regraft.research.diagnosis.results import Diagnosis, Pictures, StageResult
from regraft.research.encoder_folders import newest_encoder
from regraft.tasks.entry import LabelledData, TaskEntry
from regraft.tasks.registry import read_with_task
from regraft.tasks.whole_image.entry import ENTRIES
from regraft.train.launching import launch

_TASKS: dict[str, TaskEntry[Any]] = {entry.name: entry for entry in ENTRIES}


def diagnose(
    encoders: PathLike | Sequence[PathLike],
    on: Data,
    labels: object = None,
    *,
    task: str | None = None,
    seen: Data = None,
    out: PathLike | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    overwrite: bool = False,
    **settings: Unpack[DiagnoseKeywords],
) -> Diagnosis:
    """Find out which stage of which encoder suits some labelled images best.

    Args:
        encoders: One or more timm or hub names, folders that `pretrain` wrote, or checkpoints.
        on, labels: Labelled images in any form that `fit` takes.
        task: "classification", "multilabel" or "regression". By default it follows from the labels.
        seen: Labelled images of the classes that the encoders were pretrained on, which some measures need.
        out: A folder to write the result and its report to. Without it, nothing is written.
        image_column, label_column: A table's columns, where their names leave it unclear.
        group_column: A table's column of patients or parts. The images of each are held out together.
        overwrite: Replace the diagnosis in `out`.
        **settings: `protocol`, `size`, `max_images`, `neighbours`, `channels`, `seed` and `device`, as in
            docs/diagnosing.md.

    Returns:
        A `Diagnosis`: the `ranking` of all stages, best first; the `command` that fits the best one; and the papers'
        measures for each of the `encoders`.

    Raises:
        RegraftError: An encoder cannot be opened, or the data or a setting cannot be used.

    >>> import regraft
    >>> diagnosis = regraft.diagnose("model", "photos/train")
    >>> diagnosis.ranking[0].accuracy
    1.0
    """
    chosen = DiagnoseSettings.from_layers(settings)
    listed = [encoders] if isinstance(encoders, str | os.PathLike) else encoders
    names = list(dict.fromkeys(os.fspath(name) for name in listed))
    if not names:
        raise RegraftError("There is no encoder to diagnose. Name at least one.")
    if chosen.channels and out is None:
        raise RegraftError("Channels are drawn in the report. Give `out`, a folder to write it to.")
    fabric = launch(chosen.device)
    with (
        claimed_run(out, overwrite=overwrite, inputs=[*names, on, labels, seen]) as run,
        collected_warnings() as warnings,
    ):
        columns = Columns(image_column, label_column)
        among = [look_up("task of whole images called", task, _TASKS)] if task else list(_TASKS.values())
        entry, splits = read_with_task(LabelledData(on, labels, replace(columns, group=group_column)), among)
        say(entry.describe(splits))
        train = entry.for_training(training_split(splits), FitSettings())
        posed = entry.imported("task").of(train, FitSettings())
        test = entry.for_scoring(splits["test"], posed.classes) if "test" in splits and splits["test"].classes else None
        seen_images = None if seen is None else training_split(open_splits(seen, None, columns)).for_classification()
        examiner = Examiner(posed, train, test, seen_images, chosen, fabric)
        opened = [examiner.open(newest_encoder(name)) for name in names]  # all first: a bad one stops the run at once
        channels = Channels.parse(chosen.channels, opened) if chosen.channels else None
        examined = [examiner.examine(encoder, name) for encoder, name in zip(opened, names, strict=True)]

        ranking, target = ranked(examined), examined[0].target.images
        flags = {"labels": labels, "task": task, "image-column": image_column, "label-column": label_column}
        flags |= {"group-column": group_column, "size": chosen.size}
        diagnosis = Diagnosis(
            recommendation=recommendation(ranking, posed),
            command=_fit_command(on, ranking[0], flags),
            protocol=chosen.protocol,
            images=len(target),
            ranking=ranking,
            encoders=[each.result for each in examined],
            metric=posed.metric_name,
            metric_is_share=posed.metric_is_share,
        )

        def write(folder: Path) -> None:
            write_json(folder / DIAGNOSIS, {"format": 1, **asdict(diagnosis)})
            pictures = [
                Pictures(
                    feature_maps(each.target, each.seen, chosen.seed),
                    channels.drawn(encoder, fabric.device, chosen.seed) if channels else [],
                )
                for encoder, each in zip(opened, examined, strict=True)
            ]
            write_diagnose_page(folder / REPORT, diagnosis, pictures, target.origin, warnings)

        if run:
            run.begin("diagnose", chosen)
            on_first_process(lambda: write(run.path))
    return diagnosis


def _fit_command(data: Data, best: StageResult, flags: dict[str, Any]) -> str:
    words = ["regraft", "fit", os.fspath(data) if isinstance(data, str | os.PathLike) else "DATA"]
    for flag, value in ({"encoder": best.encoder, "cut": best.stage, "head": "linear"} | flags).items():
        if isinstance(value, str | int | os.PathLike):
            words += [f"--{flag}", str(value)]
    return shlex.join(words)
