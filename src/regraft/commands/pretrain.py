"""`pretrain`: images in, an encoder out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from regraft.augment.presets import preset_named
from regraft.augment.views import Viewer
from regraft.base.errors import RegraftError, look_up
from regraft.base.files import PathLike
from regraft.base.keywords import PretrainKeywords
from regraft.base.progress import collected_warnings, say
from regraft.base.recipes import pinned_settings
from regraft.base.settings import PretrainSettings
from regraft.base.text import counted
from regraft.data.image_set import ImageSet
from regraft.data.sources import Data, Splits, open_splits, training_split
from regraft.data.store import build_store, side_for_crops, typical_side
from regraft.data.tables import Columns
from regraft.diagnosis.monitor import PretrainingMonitor
from regraft.models.encoders import open_encoder, save_encoder, snapshot_folder
from regraft.networks.projector import LAYOUTS
from regraft.objectives.table import OBJECTIVES
from regraft.report.pretrain_page import write_pretrain_page
from regraft.runtime.inference import Inference
from regraft.runtime.processes import launch, on_first_process
from regraft.runtime.seeds import seeded
from regraft.train.batches import LiveViews
from regraft.train.loop import Loop
from regraft.train.run_folder import REPORT, RunFolder


def pretrain(
    data: Data,
    labels: object = None,
    *,
    out: PathLike,
    image_column: str | None = None,
    label_column: str | None = None,
    recipe: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Unpack[PretrainKeywords],
) -> Path:
    """Pretrain an encoder on your images, with or without labels.

    Args:
        data, labels: Images in any form that `fit` takes. The objectives "moco" and "byol" need no labels.
        out: The folder to write the encoder and its report to.
        image_column, label_column: A table's columns, where their names leave it unclear.
        recipe: A TOML file of settings, or the name of one that ships with regraft. Keywords win over it.
        resume: Continue the run in `out`.
        overwrite: Replace the run in `out`.
        **settings: Any setting of docs/settings.md, such as `objective`, `projector`, `encoder` and `epochs`.

    Returns:
        The encoder's folder, which `fit` and `diagnose` take as an encoder.

    Raises:
        RegraftError: The data or a setting cannot be used, or the training diverges.

    >>> import regraft
    >>> regraft.pretrain("photos/train", out="mine", encoder="resnet10-narrow", scratch=True, epochs=1).name
    'mine'
    """
    pinned = pinned_settings("pretrain", PretrainSettings, recipe, settings)
    chosen = resolved_settings(pinned)
    kind, preset = OBJECTIVES[chosen.objective], preset_named(chosen.augment)
    fabric = launch(chosen.device, chosen.precision)
    run = RunFolder(out, resume, overwrite)
    run.protect(chosen.encoder)

    with collected_warnings() as warnings:
        splits = open_splits(data, labels, Columns(image_column, label_column))
        images = _training_images(splits, kind.needs_labels)
        encoder = open_encoder(chosen, lambda: typical_side(images), preset.normalise)
        size = encoder.spec.size
        store = build_store(images, side_for_crops(images, size))
        if len(store) < 2:
            raise RegraftError(f"{images.origin} holds one image, and pretraining needs more. Add some.")
        watched = (
            build_store(splits["validation"], store.side, store.scale) if len(splits.get("validation", ())) else store
        )
        with seeded(chosen.seed, 1):
            objective = kind(encoder, chosen, len(images.classes), len(store))
        run.begin("pretrain", chosen, data=store.fingerprint())  # a checkpoint holds all of the encoder
        say(f"Pretraining with {chosen.objective} on {counted(len(store), 'image')} at {size} px.")

        watch = PretrainingMonitor(
            encoder, watched, Inference.on(fabric.device, chosen.precision), chosen.epochs, len(store)
        )

        def keep(folder: Path, epoch: int) -> None:
            on_first_process(lambda: save_encoder(folder, objective, chosen, images.classes, epoch))

        def after_epoch(epoch: int) -> dict[str, float]:
            kept_by_now, kept_before = (done * chosen.snapshots // chosen.epochs for done in (epoch, epoch - 1))
            if kept_by_now > kept_before and epoch < chosen.epochs:
                keep(snapshot_folder(run.path, epoch), epoch)
            if figures := watch(epoch):
                probe = f"probe {figures['probe_accuracy']:.1%}, " if "probe_accuracy" in figures else ""
                say(f"Epoch {epoch} of {chosen.epochs}: {probe}RankMe {figures['rankme']:.1f}")
            return figures

        batches = LiveViews(Viewer(store, size, fabric.device, resident=True), preset, kind.view_count, chosen.seed)
        history = Loop(objective, batches, chosen, fabric, run, after_epoch, "batch_size" in pinned).train()
        keep(run.path, chosen.epochs)
    is_validated = watched is not store
    on_first_process(
        lambda: write_pretrain_page(
            run.path / REPORT, chosen, encoder.spec, store.images, history, is_validated, warnings
        )
    )
    return run.path


def resolved_settings(pinned: Mapping[str, Any]) -> PretrainSettings:
    """What is not pinned follows the objective."""
    kind = look_up("objective", pinned.get("objective", PretrainSettings.objective), OBJECTIVES)
    chosen = PretrainSettings.from_layers(kind.defaults(pinned), pinned)
    preset_named(chosen.augment)
    look_up("projector", chosen.projector, LAYOUTS)
    return chosen


def _training_images(splits: Splits, needs_labels: bool) -> ImageSet:
    if needs_labels:
        return training_split(splits).for_classification()
    parts = [splits[name] for name in ("train", "unlabelled") if name in splits] or [training_split(splits)]
    return ImageSet.joined(parts, " and ".join(part.origin for part in parts))
