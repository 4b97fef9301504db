"""`pretrain`: images in, an encoder out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from torch.optim.swa_utils import update_bn

from regraft.core.errors import RegraftError, look_up
from regraft.core.files import PathLike
from regraft.core.keywords import PretrainKeywords
from regraft.core.processes import on_first_process
from regraft.core.progress import collected_warnings, say
from regraft.core.recipes import pinned_settings
from regraft.core.run_folder import REPORT, RunFolder, claimed_run
from regraft.core.settings import PretrainSettings
from regraft.core.text import counted
from regraft.core.unused_settings import warn_of_unused_settings
from regraft.data.image_set import ImageSet
from regraft.data.sources import Data, Splits, open_splits, training_split
from regraft.data.store import build_store, side_for_crops, typical_side
from regraft.data.tables.columns import Columns
from regraft.networks.augment.presets import PLAIN, preset_named
from regraft.networks.augment.views import Viewer
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.runtime.inference import Inference
from regraft.networks.runtime.seeds import seeded
from regraft.research.diagnosis.monitor import PretrainingMonitor
from regraft.research.encoder_folders import save_encoder, snapshot_folder
from regraft.research.objectives.table import OBJECTIVES
from regraft.research.pretrain_page import write_pretrain_page
from regraft.train.batches import LiveViews
from regraft.train.launching import Fabric, launch
from regraft.train.loop import Loop

# The share of the learning rate that pretrained weights get, as the rates are meant for a random start.
_PRETRAINED_LR_FACTOR = 0.1
_PRETRAINED_TRANSFORMER_LR_FACTOR = 0.02
_TARGET_MEMORIES_A_RUN = (
    20  # a target remembers about 1 / (1 - momentum) steps, and a run is at least this many times that
)
_LEAST_TARGET_MOMENTUM = 0.9
_STATISTICS_IMAGES = 1024
_STATISTICS_BATCH = 64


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
    fabric = launch(chosen.device, chosen.precision)
    inputs = [data, labels, chosen.encoder, recipe]
    with claimed_run(out, resume=resume, overwrite=overwrite, inputs=inputs) as run, collected_warnings() as warnings:
        if run is None:
            raise RegraftError("Pretraining needs `out`. Name a folder to write the encoder to.")
        splits = open_splits(data, labels, Columns(image_column, label_column))
        warn_of_unused_settings(chosen, pinned)
        _train(splits, chosen, fabric, run, warnings, pinned)
    return run.out


def pretrain_briefly(images: ImageSet, out: Path, pinned: Mapping[str, Any]) -> None:
    """Write the same encoder as `pretrain` does, but without the monitor, the checkpoints and the report.

    This is for runs of a few steps, in which those would take most of the time.
    """
    settings = resolved_settings(pinned)
    fabric = launch(settings.device, settings.precision)
    with claimed_run(out, resume=True) as run:
        assert run is not None
        _train({"train": images}, settings, fabric, run, (), pinned, is_brief=True)


def _train(
    splits: Splits,
    settings: PretrainSettings,
    fabric: Fabric,
    run: RunFolder,
    warnings: Sequence[str],
    pinned: Mapping[str, Any],
    *,
    is_brief: bool = False,
) -> None:
    """Train an encoder, and write it and its snapshots to the run's folder, with a report unless the run is brief."""
    objective_class = OBJECTIVES[settings.objective]
    preset = preset_named(settings.augment)
    images = _training_images(splits, objective_class.needs_labels)
    encoder = open_encoder(settings, lambda: typical_side(images), preset.normalise)
    size = encoder.spec.size
    store = build_store(images, side_for_crops(images, size))
    if len(store) < 2:
        raise RegraftError(f"{images.origin} holds one image, and pretraining needs more. Add some.")
    is_validated = len(splits.get("validation", ())) > 0
    monitored = build_store(splits["validation"], store.side, store.scale) if is_validated else store
    settings = _suited_to_run(settings, pinned, encoder, len(store))
    with seeded(settings.seed, 1):
        objective = objective_class(encoder, settings, len(images.classes), len(store))
    run.begin("pretrain", settings, data=store.fingerprint())  # not the encoder's: a checkpoint holds all its weights
    say(f"Pretraining with {settings.objective} on {counted(len(store), 'image')} at {size} px.")

    inference = Inference.on(fabric.device, settings.precision)
    monitor = None if is_brief else PretrainingMonitor(encoder, monitored, inference, settings.epochs, len(store))

    def save(folder: Path, epoch: int) -> None:
        on_first_process(lambda: save_encoder(folder, objective, settings, images.classes, epoch))

    def after_epoch(epoch: int) -> dict[str, float]:
        has_snapshot, is_measured = _has_snapshot(epoch, settings), monitor and monitor.is_due(epoch)
        if settings.refresh_batch_norm and (has_snapshot or is_measured or epoch == settings.epochs):
            _refresh_batch_norm(encoder, viewer)
        if has_snapshot:
            save(snapshot_folder(run.path, epoch), epoch)
        figures = monitor(epoch) if monitor and is_measured else {}
        if figures:
            probe = f"probe {figures['probe_accuracy']:.1%}, " if "probe_accuracy" in figures else ""
            say(f"Epoch {epoch} of {settings.epochs}: {probe}RankMe {figures['rankme']:.1f}")
        return figures

    viewer = Viewer(store, size, fabric.device, resident=True)
    batches = LiveViews(viewer, preset, objective_class.view_count, settings.seed)
    loop = Loop(objective, batches, settings, fabric, None if is_brief else run, after_epoch, "batch_size" in pinned)
    history = loop.train()
    save(run.path, settings.epochs)
    if is_brief:
        return
    on_first_process(
        lambda: write_pretrain_page(
            run.path / REPORT,
            encoder_folder=run.out,
            settings=settings,
            spec=encoder.spec,
            images=store.images,
            history=history,
            is_validated=is_validated,
            warnings=warnings,
        )
    )


def _suited_to_run(
    settings: PretrainSettings, pinned: Mapping[str, Any], encoder: Encoder, images: int
) -> PretrainSettings:
    """Return the settings with those defaults that depend on the first weights and on the run's length."""
    if not settings.scratch and not pinned.keys() & {"lr", "encoder_lr_factor"}:
        factor = _PRETRAINED_TRANSFORMER_LR_FACTOR if encoder.is_transformer else _PRETRAINED_LR_FACTOR
        settings = replace(settings, encoder_lr_factor=factor)
    if OBJECTIVES[settings.objective].view_count > 1 and "target_momentum" not in pinned:
        # In a short run, a slow target would hardly leave its random start.
        steps = settings.epochs * max(1, images // settings.batch_size)
        momentum = max(_LEAST_TARGET_MOMENTUM, 1 - _TARGET_MEMORIES_A_RUN / steps)
        settings = replace(settings, target_momentum=min(settings.target_momentum, momentum))
    return settings


def _refresh_batch_norm(encoder: Encoder, viewer: Viewer) -> None:
    """Replace the running statistics with those of plain images. Training does not read them, so it is unchanged."""
    rows = np.random.default_rng(0).permutation(len(viewer.store))[:_STATISTICS_IMAGES]
    batches = np.array_split(rows, max(1, len(rows) // _STATISTICS_BATCH))
    with seeded(0, device=viewer.device):  # for any dropout
        update_bn((viewer.prepare(batch, [PLAIN], ())() for batch in batches), encoder)


def _has_snapshot(epoch: int, settings: PretrainSettings) -> bool:
    """Snapshots divide the run evenly. The last one is the finished encoder itself."""
    due_now = epoch * settings.snapshots // settings.epochs
    due_before = (epoch - 1) * settings.snapshots // settings.epochs
    return due_now > due_before and epoch < settings.epochs


def resolved_settings(pinned: Mapping[str, Any]) -> PretrainSettings:
    """Return the user's settings, completed with the objective's defaults and checked."""
    objective_class = look_up("objective", pinned.get("objective", PretrainSettings.objective), OBJECTIVES)
    settings = PretrainSettings.from_layers(objective_class.defaults(pinned), pinned)
    preset_named(settings.augment)
    return settings


def _training_images(splits: Splits, needs_labels: bool) -> ImageSet:
    """Return the training split, joined by the unlabelled one if the objective needs no labels."""
    if needs_labels:
        return training_split(splits).for_classification()
    parts = [splits[name] for name in ("train", "unlabelled") if name in splits] or [training_split(splits)]
    return ImageSet.joined(parts, " and ".join(part.origin for part in parts))
