"""The report of `pretrain`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from regraft.core.settings import PretrainSettings
from regraft.core.text import counted
from regraft.data.image_set import ImageSet
from regraft.networks.encoders.encoder import EncoderSpec
from regraft.report.measures import curves
from regraft.report.page import Section, write_page
from regraft.research.diagnosis.monitor import has_collapsed
from regraft.train.loop import History


def write_pretrain_page(
    path: Path,
    *,
    encoder_folder: Path,
    settings: PretrainSettings,
    spec: EncoderSpec,
    images: ImageSet,
    history: History,
    is_validated: bool,
    warnings: Sequence[str],
) -> None:
    """Write the page to `path`. `encoder_folder` is where the user will find the encoder."""
    last = history[-1]
    after = f"After {counted(settings.epochs, 'epoch')} of {settings.objective}"
    measured_on = "validation images" if is_validated else "the images that it was pretrained on"
    if has_collapsed(last, len(images)):
        answer = f"{after}, this encoder has collapsed: all images give nearly the same features, so do not use it."
    elif "probe_accuracy" in last:
        answer = (
            f"{after}, a simple classifier on this encoder (a linear probe) gets {last['probe_accuracy']:.1%} right, "
            f"on {measured_on}."
        )
    else:
        answer = (
            f"{after}, this encoder tells images apart, with no sign of collapse: its features vary in about "
            f"{last['rankme']:.0f} directions."
        )
    minutes = sum(row["seconds"] for row in history) / 60
    start = "random weights" if settings.scratch else spec.origin
    terms = [
        ("Encoder", f"{spec.architecture} at {spec.size} px, from {start}"),
        ("Objective", f"{settings.objective}, projector {settings.projector}, augmentation {settings.augment}"),
        ("Data", f"{counted(len(images), 'image')}, {counted(len(images.classes), 'class')}"),
        ("Training", f"{int(last['step']):,} steps of {settings.optimiser} in {minutes:.1f} minutes"),
    ]
    sections = [
        Section(
            "Over the epochs",
            f"An epoch is one pass over the images. All but the loss are measured on a sample of {measured_on}.",
            curves([("", None, history)]),
        ),
        Section("The run", "run.json holds every setting, and metrics.jsonl these figures.", terms=terms),
        Section(
            "Does it transfer?",
            "The figures above cannot tell whether it helps on other images. Measure it on those that you care about:",
            command=shlex.join(["regraft", "diagnose", str(encoder_folder), "--on", "DATA"]),
        ),
    ]
    write_page(path, f"regraft pretrain: {images.origin}", answer, sections, warnings)
