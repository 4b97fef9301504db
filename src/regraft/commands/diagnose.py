"""`diagnose`: which encoder and stage transfer to some data, and why."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from regraft.base.errors import RegraftError
from regraft.base.files import PathLike, write_json
from regraft.base.progress import collected_warnings
from regraft.base.settings import DiagnoseSettings
from regraft.data.sources import Data, open_splits, training_split
from regraft.data.tables import Columns
from regraft.diagnosis.channels import Channels
from regraft.diagnosis.examination import Examiner, ranked, recommendation
from regraft.diagnosis.profile import feature_maps
from regraft.diagnosis.results import Diagnosis, Pictures, StageResult
from regraft.models.encoders import newest_encoder
from regraft.report.diagnose_page import write_diagnose_page
from regraft.runtime.processes import launch, on_first_process
from regraft.train.run_folder import DIAGNOSIS, FORMAT, REPORT, RunFolder


def diagnose(
    encoders: PathLike | Sequence[PathLike],
    on: Data,
    labels: Any = None,
    *,
    seen: Data = None,
    out: PathLike | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Diagnosis:
    """Rank the stages of some encoders on labelled images. With `out`, write the result and its report there.

    `seen` holds the classes that the encoders were pretrained on. `settings` are `protocol`, `size`, `max_images`,
    `neighbours`, `channels`, `seed` and `device`.
    """
    chosen = DiagnoseSettings.from_layers(settings)
    listed = [encoders] if isinstance(encoders, str | os.PathLike) else encoders
    names = list(dict.fromkeys(os.fspath(name) for name in listed))
    if not names:
        raise RegraftError("There is no encoder to diagnose. Name at least one.")
    if chosen.channels and out is None:
        raise RegraftError("Channels are drawn in the report. Give `out`, a folder to write it to.")
    fabric = launch(chosen.device)
    run = None if out is None else RunFolder(out, overwrite=overwrite)
    if run:
        run.protect(*names)

    with collected_warnings() as warnings:
        columns = Columns(image_column, label_column)
        splits = open_splits(on, labels, columns)
        test = splits["test"].labelled() if "test" in splits and splits["test"].classes else None
        seen_images = None if seen is None else training_split(open_splits(seen, None, columns)).for_classification()
        examiner = Examiner(training_split(splits).for_classification(), test, seen_images, chosen, fabric)
        opened = [examiner.open(newest_encoder(name)) for name in names]  # all first: a bad one stops the run at once
        channels = Channels.parse(chosen.channels, opened) if chosen.channels else None
        examined = [examiner.examine(encoder, name) for encoder, name in zip(opened, names, strict=True)]

    ranking, target = ranked(examined), examined[0].target.images
    flags = {"labels": labels, "image-column": image_column, "label-column": label_column, "size": chosen.size}
    command, results = _fit_command(on, ranking[0], flags), [each.result for each in examined]
    diagnosis = Diagnosis(recommendation(ranking), command, chosen.protocol, len(target), ranking, results)

    def write(run: RunFolder) -> None:
        write_json(run.path / DIAGNOSIS, {"format": FORMAT, **asdict(diagnosis)})
        pictures = [
            Pictures(
                feature_maps(each.target, each.seen, chosen.seed),
                channels.drawn(encoder, fabric.device, chosen.seed) if channels else [],
            )
            for encoder, each in zip(opened, examined, strict=True)
        ]
        write_diagnose_page(run.path / REPORT, diagnosis, pictures, target.origin, warnings)

    if run:
        run.begin("diagnose", chosen)
        on_first_process(lambda: write(run))
    return diagnosis


def _fit_command(data: Data, best: StageResult, flags: dict[str, Any]) -> str:
    words = ["regraft", "fit", os.fspath(data) if isinstance(data, str | os.PathLike) else "DATA"]
    for flag, value in ({"encoder": best.encoder, "cut": best.stage, "head": "linear"} | flags).items():
        if isinstance(value, str | int | os.PathLike):
            words += [f"--{flag}", str(value)]
    return shlex.join(words)
