"""A model as an ONNX file, which is written only if it answers as the model does. It needs the extra `export`."""

import glob
import uuid
from collections.abc import Iterator
from copy import copy, deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from PIL import Image

from regraft.core.errors import RegraftError, some
from regraft.core.files import (
    move_over,
    read_versioned,
    staging_in,
    write_bytes,
    write_with_description,
    writing_errors_named,
)
from regraft.core.progress import progress, say
from regraft.core.text import counted, significant
from regraft.data.folds import groups_of
from regraft.data.images.reader import Decoded, read_all
from regraft.data.sources import open_images
from regraft.data.store import PixelStore
from regraft.networks.runtime.inference import Inference
from regraft.networks.runtime.timing import milliseconds
from regraft.pipeline.exporting.graphs import INPUT, flexible_graph, portable_graph
from regraft.pipeline.exporting.int8 import has_token_products, quantised
from regraft.pipeline.exporting.running import Session
from regraft.pipeline.exporting.tiles import tiling_of
from regraft.tasks.entry import Split
from regraft.tasks.fitted_model import FittedModel, readable_outputs
from regraft.tasks.task import Outputs

MOST_WEIGHT_BYTES = 2_000_000_000  # in the file itself, which its format limits to 2 GiB
_DESCRIPTION_FORMAT = 1
_MOST_LOSS = 0.01  # a point of accuracy, or a hundredth of an error
_LEAST_IMAGES = 100  # that can show a loss of one point


def description_path(path: Path) -> Path:
    """Return the file that describes a portable one."""
    return path.with_name(f"{path.name}.json")


def is_described(path: Path) -> bool:
    """Return whether a portable file's description lies beside `path`, and not just a user's file of that name."""
    try:
        return "outputs" in read_versioned(description_path(path), _DESCRIPTION_FORMAT)
    except RegraftError:
        return False


def write_onnx(
    model: FittedModel[Any, Any], path: Path, *, portable: bool, int8: bool, images: Split[Any] | None
) -> None:
    """Write the file. `images`, with or without labels, are those to compare it with the model on."""
    if int8 and images and (count := len(np.unique(groups_of(images.store)))) < _LEAST_IMAGES:
        raise RegraftError(
            f"{counted(count, 'distinct image')} cannot show whether 8 bits lose a point. Add {_LEAST_IMAGES - count} "
            "to --images, which need no labels, or leave --int8 out."
        )
    if portable and images:
        _require_usual_shape(model, images.store)
    model = copy(model)
    model.network, model.inference = deepcopy(model.network).cpu(), Inference.on("cpu", "float32")
    graph = portable_graph(model) if portable else flexible_graph(model)
    with writing_errors_named(path), staging_in(path.parent) as staging:
        file = _saved(graph, staging, path.name)
        _check_on_blotches(Session(file), model, path, portable)
        if images:
            files = (_saved(each, staging, path.name) for each in _quantised(graph, portable)) if int8 else iter([file])
            file = _first_that_agrees(files, model, images, path)
        seconds = Session(file, threads=1).seconds(model.frame)
        megabytes = sum(each.stat().st_size for each in file.parent.iterdir()) / 1e6
        _publish(file, path, _description(model) if portable else None)
    say(f"The file has {significant(megabytes)} MB. An image takes {milliseconds(seconds)} on one core.")


def _require_usual_shape(model: FittedModel[Any, Any], store: PixelStore) -> None:
    if tiling := tiling_of(model.network):
        rows = [row for row, aspect in enumerate(store.aspects) if tiling.frame(aspect) != model.frame]
        if others := [store.images.items[row].name for row in rows]:
            raise RegraftError(
                "A --portable file takes only images in the shape of {}×{}, ".format(*model.frame)
                + f"unlike {some(others, 3)}. Leave --portable out, or leave those out of --images."
            )


def _saved(graph: onnx.ModelProto, staging: Path, name: str) -> Path:
    """Write the graph to a new subfolder, and its weights beside it if they are too large to go in."""
    number = uuid.uuid4().hex[:8]
    (staging / number).mkdir()
    if sum(len(weight.raw_data) for weight in graph.graph.initializer) <= MOST_WEIGHT_BYTES:
        onnx.save_model(graph, staging / number / name, "protobuf")
    else:  # under a new name each time, so that a file can never be paired with another's weights
        beside = {"save_as_external_data": True, "location": f"{name}.{number}.data"}
        onnx.save_model(deepcopy(graph), staging / number / name, "protobuf", **beside)  # type: ignore[arg-type]
    return staging / number / name


def _publish(file: Path, path: Path, description: dict[str, Any] | None) -> None:
    pattern = f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.data"
    replaced = list(path.parent.glob(pattern)) if path.exists() else []
    for weights in file.parent.glob(pattern):
        move_over(weights, path.with_name(weights.name))
        say(f"The weights are too large for one ONNX file. Keep {weights.name} beside it.")
    if description or is_described(path):
        write_with_description(path, file.read_bytes(), description_path(path), description)
    else:
        write_bytes(path, file.read_bytes())
    for weights in replaced:
        weights.unlink()


def _check_on_blotches(session: Session, model: FittedModel[Any, Any], path: Path, portable: bool) -> None:
    """Compare the file with `predict` on blotches from coarse to fine, in two batch sizes other than the traced one."""
    random, name, sizes = np.random.default_rng(0), model.export_names[0], [model.frame] * 4
    if not portable and (tiling := tiling_of(model.network)):
        other = tiling.frame(0.6 * tiling.usual_aspects[0])
        if tiling.frame(other[0] / other[1]) == other:  # else it is resized again, and Pillow rounds as it resizes
            sizes[0] = other
    blotches = (Image.fromarray(random.integers(0, 256, (n, n, 3), np.uint8)) for n in (2, 4, 8, 32))
    images = [np.asarray(each.resize(size)) for each, size in zip(blotches, sizes, strict=True)]
    ours = np.concatenate([readable_outputs(*each)[name] for each in model.each_image(open_images(images))], axis=None)
    theirs = np.concatenate([session.run(np.stack(batch), [name])[0] for batch in (images[:1], images[1:])], None)
    gap = np.abs(theirs - ours).max() / max(1, np.abs(ours).max())
    if not gap <= model.export_tolerance:
        raise RegraftError(
            f"{path} was not written, as its answers differ from those of `predict` by {gap:.4f}. "
            "Upgrade onnxscript and onnxruntime."
        )


def _quantised(graph: onnx.ModelProto, portable: bool) -> Iterator[onnx.ModelProto]:
    """Yield the faster graph first, and then the more exact one."""
    if not portable and has_token_products(graph):
        yield quantised(graph, products=True)
        say("Multiplying in 8 bits loses too much, so only the weights are rounded.")
    yield quantised(graph, products=False)


def _first_that_agrees(files: Iterator[Path], model: FittedModel[Any, Any], images: Split[Any], path: Path) -> Path:
    task, ours = model.task_definition, model.outputs(images.store)
    has_labels, groups = task.entry.has_labels(images.labelled), groups_of(images.store)
    for file in files:
        theirs = _outputs_of_file(Session(file), model, images)
        theirs |= {name: np.array(theirs[name], own.dtype) for name, own in ours.items() if isinstance(own, np.ndarray)}
        changed = int((~task.agreement(ours, theirs)).sum())
        loss = changed / len(images)
        figures = f"The file changes the model's answer for {changed:,} of {counted(len(images), 'image')}."
        if has_labels:
            before, after = (task.metrics(images.labelled, each, groups) for each in (ours, theirs))
            if (measured := after.loss_against(before)) is not None:
                (metric, value), reference = after.main_figure(), before.main_figure()[1]
                loss, figures = measured, f"{figures} Its {metric} is {value}, and the model's {reference}."
        if round(loss, 6) <= _MOST_LOSS:
            say(figures)
            return file
    advice = "" if has_labels else ", or give labelled --images: without labels, every change is a loss"
    raise RegraftError(f"{path} was not written, as it loses more than one point. {figures} Leave --int8 out{advice}.")


def _outputs_of_file(session: Session, model: FittedModel[Any, Any], images: Split[Any]) -> Outputs:
    names, items, by_image = model.export_names, images.store.images.items, []
    needed = model.task_definition.output_names
    framing = tiling.frame if (tiling := tiling_of(model.network)) else lambda _: model.frame
    with progress("Checking the file", len(items)) as advance:
        for frame in read_all(items, max(model.frame), model.scale, keep_aspect=framing):
            if not isinstance(frame, Decoded):
                raise RegraftError(f"An image in {images.store.images.origin} changed during the run. Restore it.")
            batches = zip(names, session.run(frame.pixels[None], names), strict=True)
            outputs = model.from_export({name: batch[0] for name, batch in batches}, frame)
            by_image.append([outputs[name] for name in needed])
            advance(1)
    return dict(zip(needed, map(list, zip(*by_image, strict=True)), strict=True))


def _description(model: FittedModel[Any, Any]) -> dict[str, Any]:
    """Return what a program must know to use the portable file."""
    taken = {"name": INPUT, "shape": [1, 3, *model.frame[::-1]], "type": "float32", "colours": "RGB, from 0 to 1"}
    taken["resizing"] = "the whole upright image, resized to that shape with an antialiased bicubic filter"
    if tiling := tiling_of(model.network):
        taken["aspects"] = tiling.usual_aspects
        taken["resizing"] = f"only if its width over height is within `aspects` (never stretch it): {taken['resizing']}"
    facts = {"format": _DESCRIPTION_FORMAT, "task": model.task, "classes": model.classes}
    return facts | {"input": taken, "outputs": model.export_names} | model.export_facts()
