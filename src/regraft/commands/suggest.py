"""`suggest`: which images to label next."""

import numbers
import os
from collections.abc import Sequence
from typing import Any, TextIO

import numpy as np
import torch
from torch import Tensor

from regraft.augment.views import as_images
from regraft.base.errors import RegraftError
from regraft.base.files import PathLike, atomic, new_file
from regraft.base.progress import collected_warnings, progress, say, warn
from regraft.base.settings import FitSettings
from regraft.commands.load import load
from regraft.data.folds import sample_by_class
from regraft.data.sources import Data, open_images
from regraft.data.store import PixelStore, build_store
from regraft.features.extraction import Extractor
from regraft.learners.probe import tensors
from regraft.measure.coverage import representatives
from regraft.models.encoders import open_encoder
from regraft.models.model import Model
from regraft.models.out_of_distribution import joint_embedding
from regraft.models.prediction_table import write_table
from regraft.report.contact_sheet import write_contact_sheet
from regraft.runtime.inference import Inference

_LOOKED_AT, _MOST_PICKS = 5000, 2500


def suggest(
    images: Data,
    count: int = 50,
    *,
    model: Any = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    seed: int | None = None,
    device: str | None = None,
) -> list[str]:
    """The images that best stand for all of them, most useful first.

    `model` was fitted to what is labelled so far. `out` is a `.csv` table to fill in; a contact sheet goes beside it.
    """
    if not isinstance(count, numbers.Integral) or not 1 <= count <= _MOST_PICKS:
        raise RegraftError(f"--count is {count!r}. Make it a whole number between 1 and {_MOST_PICKS:,}.")
    settings = FitSettings.from_layers({"seed": seed, "device": device})
    table = None if out is None else new_file(out, [".csv"], overwrite)
    sheet = table and new_file(table.with_suffix(".html"), [".html"], overwrite)
    model = load(model, device=settings.device) if isinstance(model, str | os.PathLike) else model
    if not isinstance(model, Model | None):
        raise RegraftError("`suggest` cannot take a detector into account. Leave --model out.")

    with collected_warnings() as warnings:
        found = open_images(images)
        if len(found) > _LOOKED_AT:
            say(f"Choosing among a random {_LOOKED_AT:,} of the {len(found):,} images.")
        found = found.subset(sample_by_class(np.zeros(len(found), int), _LOOKED_AT, settings.seed))
        if model:
            store = build_store(found, model._classifier.size, model._scale)
            picks = representatives(_likeness(model, store), count, model._classifier.familiarity.references.cpu())
        else:
            encoder = open_encoder(settings)
            store = build_store(found, encoder.spec.size)
            features = Extractor(encoder, Inference.on(settings.device), encoder.stages)(store)
            picks = representatives(joint_embedding(tensors(features)), count)
        if len(picks) < count:
            warn(f"{found.origin} holds only {len(picks):,} distinct images that are not labelled yet.")
    picked = store.subset(np.array(picks, np.int64))
    files = [item.name for item in picked.images.items]
    if table and sheet:
        with atomic(table) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            write_suggestions(files, file)
        write_contact_sheet(sheet, picked, table.name, warnings)
    return files


def write_suggestions(files: Sequence[str], out: TextIO) -> None:
    write_table(("file", "label"), ((file, "") for file in files), out)


def _likeness(model: Model, store: PixelStore) -> Tensor:
    classifier, inference, parts = model._classifier, model._inference, []

    def compute(rows: np.ndarray) -> Tensor:
        images = as_images(torch.from_numpy(store.take(rows)).to(inference.device))
        return torch.nn.functional.normalize(classifier.logits_and_likeness(images)[1], dim=1).cpu()

    with progress("Extracting features", len(store)) as advance:
        for part in inference.run(classifier, compute, inference.batches(np.arange(len(store)), store.side)):
            parts.append(part)
            advance(len(part))
    return torch.cat(parts)
