"""The report of `pretrain`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from regraft.base.settings import PretrainSettings
from regraft.base.text import counted
from regraft.data.image_set import ImageSet
from regraft.diagnosis.monitor import has_collapsed
from regraft.networks.encoder import EncoderSpec
from regraft.report.measures import curves
from regraft.report.page import Section, write_page
from regraft.train.loop import History


def write_pretrain_page(
    path: Path,
    settings: PretrainSettings,
    spec: EncoderSpec,
    images: ImageSet,
    history: History,
    is_validated: bool,
    warnings: Sequence[str],
) -> None:
    last, after = history[-1], f"After {counted(settings.epochs, 'epoch')} of {settings.objective}"
    watched = "validation images" if is_validated else "the images that it was pretrained on"
    if has_collapsed(last, len(images)):
        answer = f"{after}, this encoder has collapsed: all images give nearly the same features, so do not use it."
    elif "probe_accuracy" in last:
        answer = f"{after}, a linear probe on this encoder gets {last['probe_accuracy']:.1%} right, on {watched}."
    else:
        answer = (
            f"{after}, this encoder's features use about {last['rankme']:.0f} directions, with no sign of collapse."
        )
    minutes = sum(row["seconds"] for row in history) / 60
    terms = [
        ("Encoder", f"{spec.architecture} at {spec.size} px, from {'nothing' if settings.scratch else spec.origin}"),
        ("Objective", f"{settings.objective}, projector {settings.projector}, views {settings.augment}"),
        ("Data", f"{counted(len(images), 'image')}, {counted(len(images.classes), 'class')}"),
        (
            "Training",
            f"{int(last['step']):,} steps of {settings.optimiser} in {minutes:.1f} minutes",
        ),
    ]
    sections = [
        Section(
            "Over the epochs", f"All but the loss are measured on a sample of {watched}.", curves([("", None, history)])
        ),
        Section("The run", "run.json holds every setting, and metrics.jsonl these figures.", terms=terms),
        Section(
            "Does it transfer?",
            "Nothing above can tell. Measure it on the images that you care about:",
            command=shlex.join(["regraft", "diagnose", str(path.parent), "--on", "DATA"]),
        ),
    ]
    write_page(path, f"regraft pretrain: {images.origin}", answer, sections, warnings)
