"""`suggest`: which images to label next."""

import numbers
from collections.abc import Sequence
from typing import Any, TextIO

import numpy as np
from torch import Tensor

from regraft.core.csv_output import write_table
from regraft.core.errors import RegraftError
from regraft.core.files import PathLike, atomic, new_file
from regraft.core.progress import collected_warnings, say, warn
from regraft.core.settings import FitSettings
from regraft.data.folds import random_sample
from regraft.data.image_set import ImageSet
from regraft.data.images.items import RANDOM, TYPICAL
from regraft.data.sources import Data, open_examples
from regraft.data.store import PixelStore, build_store
from regraft.features.branch import Branch
from regraft.features.coverage import is_known, representatives
from regraft.features.extraction import FeatureExtractor, tensors
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.pooling import joint_embedding
from regraft.networks.runtime.inference import Inference
from regraft.pipeline.load import ModelOrFolder, opened
from regraft.report.contact_sheet import write_contact_sheet
from regraft.tasks.entry import Ability

_MOST_COMPARED = 5000
_MOST_PICKS = 2500
_THUMBNAIL_SIDE = 160
_PICKS_A_RANDOM_ONE = 3


def suggest(
    images: Data,
    count: int = 50,
    *,
    model: ModelOrFolder | None = None,
    random: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    seed: int | None = None,
    device: str | None = None,
) -> list[str]:
    """Pick the images that are most worth labelling: those that best stand for all of them.

    Those are easier than the rest, so every third pick is drawn at random. The table marks which, and `fit` states its
    accuracy from them.

    Args:
        images: Files, folders, Parquet, or images in memory.
        count: How many to pick, up to 2,500.
        model: A model of what is labelled so far, or its folder or file. Its images count as picked already.
        random: Draw every pick at random, among the images that `model` has not learnt from.
        out: A .csv table to write, for you to fill in. A page with the pictures goes beside it.
        overwrite: Replace those two files.
        seed: The seed of the random picks, and of the sample that is taken from more than 5,000 images.
        device: Where to run the encoder.

    Returns:
        The names of the picked images, most useful first.

    Raises:
        RegraftError: No image can be read, `out` exists, or the model is a detector.

    >>> import regraft
    >>> len(regraft.suggest("photos/test", 3, model="model"))
    3
    """
    if not isinstance(count, numbers.Integral) or not 1 <= count <= _MOST_PICKS:
        raise RegraftError(f"--count is {count!r}. Make it a whole number between 1 and {_MOST_PICKS:,}.")
    settings = FitSettings.from_layers({"seed": seed, "device": device})
    table = None if out is None else new_file(out, [".csv"], overwrite)
    sheet = table and new_file(table.with_suffix(".html"), [".html"], overwrite)
    fitted: Any = None if model is None else opened(model, settings.device)
    if fitted:
        fitted.task_definition.entry.require(Ability.SUGGEST)

    with collected_warnings() as warnings:
        found = open_examples(images)
        if len(found) > _MOST_COMPARED:
            say(f"Choosing among a random {_MOST_COMPARED:,} of the {len(found):,} images.")
        found = found.subset(random_sample(len(found), _MOST_COMPARED, settings.seed))
        if random:
            store, picks = _at_random(found, count, fitted, settings.seed)
        else:
            store, embeddings, known = fitted.embeddings(found) if fitted else _embeddings(found, settings)
            picks = representatives(embeddings, count, known, _is_random_turn, settings.seed)
        if len(picks) < count:
            warn(f"{found.origin} holds only {len(picks):,} distinct images that are not labelled yet.")
    picked = store.subset(np.array(picks, np.int64))
    files = [item.name for item in picked.images.items]
    if table and sheet:
        with atomic(table) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            write_suggestions(files, file, random)
        write_contact_sheet(sheet, picked, table.name, warnings, is_random=random)
    return files


def write_suggestions(files: Sequence[str], out: TextIO, is_all_random: bool) -> None:
    ways = (RANDOM if is_all_random or _is_random_turn(turn) else TYPICAL for turn in range(len(files)))
    write_table(("file", "label", "picked"), ((file, "", way) for file, way in zip(files, ways, strict=True)), out)


def _is_random_turn(turn: int) -> bool:
    """The two kinds take turns, so that whoever stops labelling early has both."""
    return (turn + 1) % _PICKS_A_RANDOM_ONE == 0


def _embeddings(images: ImageSet, settings: FitSettings) -> tuple[PixelStore, Tensor, None]:
    encoder = open_encoder(settings)
    store = build_store(images, encoder.spec.size)
    features = FeatureExtractor(Inference.on(settings.device))([Branch(encoder, encoder.stages)], store)
    return store, joint_embedding(tensors(features)), None


def _at_random(images: ImageSet, count: int, model: Any, seed: int) -> tuple[PixelStore, list[int]]:
    if model is None:
        store = build_store(images, _THUMBNAIL_SIDE)
        rows = np.arange(len(store))
    else:
        store, embeddings, known = model.embeddings(images)
        rows = np.flatnonzero(~is_known(embeddings, known))
    return store, np.random.default_rng(seed).permutation(rows)[:count].tolist()
