"""A model as one ONNX file, which is written only if it answers as the model does. It needs the extra `export`."""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from PIL import Image

from regraft.core.errors import RegraftError
from regraft.core.files import write_bytes, write_json
from regraft.core.progress import say, warn
from regraft.core.text import counted, significant
from regraft.data.folds import groups_of
from regraft.data.image_set import ImageSet
from regraft.data.sources import open_images
from regraft.data.store import PixelStore
from regraft.networks.runtime.inference import Inference
from regraft.networks.runtime.timing import milliseconds
from regraft.pipeline.exporting.graphs import INPUT, flexible_graph, output_names, portable_graph
from regraft.pipeline.exporting.int8 import has_token_products, quantised
from regraft.pipeline.exporting.running import Session
from regraft.tasks.whole_image.model import Model
from regraft.tasks.whole_image.task import ImageOutputs, ImageTask

DESCRIPTION_FORMAT = 1
_TOLERANCE = 1e-3
MOST_LOSS = 0.01  # a point of accuracy, or a hundredth of an error
_ENOUGH_IMAGES = 100  # to show a loss of one point


class _Comparison(NamedTuple):
    """How a file does beside the model, on the user's images."""

    loss: float
    figures: str


def description_path(path: Path) -> Path:
    """Return the file that describes a portable one."""
    return path.with_name(f"{path.name}.json")


def write_onnx(model: Model[Any, Any], path: Path, *, portable: bool, int8: bool, images: ImageSet | None) -> None:
    """Write the file. `images`, with or without labels, are those to compare it with the model on."""
    model = _in_float32(model)
    store = None if images is None else model._store_of(images)
    graph = portable_graph(model) if portable else flexible_graph(model)
    content = graph.SerializeToString()
    _check_on_blotches(content, model, path)
    if store is not None:
        if int8 and len(store) < _ENOUGH_IMAGES:
            warn(f"{counted(len(store), 'image')} cannot show a loss of one point. Use {_ENOUGH_IMAGES} or more.")
        content = _first_that_agrees(_quantised_files(graph, portable) if int8 else iter([content]), model, store, path)
    seconds = Session(content, threads=1).seconds(model._network.size)
    if portable:
        write_json(description_path(path), _description(model))
    write_bytes(path, content)
    say(f"The file has {significant(len(content) / 1e6)} MB. An image takes {milliseconds(seconds)} on one core.")


def _in_float32(model: Model[Any, Any]) -> Model[Any, Any]:
    network, inference = deepcopy(model._network).cpu(), Inference.on("cpu", "float32")
    return Model(model._task, network, head=model.head, cut=model.cut, scale=model._scale, inference=inference)


def _check_on_blotches(content: bytes, model: Model[Any, Any], path: Path) -> None:
    """Compare the file with `predict` on blotches from coarse to fine, in two batch sizes other than the traced one."""
    size, random = model._network.size, np.random.default_rng(0)
    blotches = (Image.fromarray(random.integers(0, 256, (n, n, 3), np.uint8)) for n in (2, 4, 8, 32))
    images = np.stack([np.asarray(each.resize((size, size))) for each in blotches])
    name = model._task.output_names[0]
    ours = np.stack(
        [outputs[name] for _, outputs in model._each_image(open_images(images)) if isinstance(outputs, dict)]
    )
    session = Session(content)
    theirs = np.concatenate([session.run(batch, [name])[0] for batch in (images[:1], images[1:])])
    gap = np.abs(theirs - ours).max() / max(1, np.abs(ours).max())
    if not gap <= _TOLERANCE:
        raise RegraftError(
            f"{path} was not written, as its answers differ from those of `predict` by {gap:.4f}. "
            "Upgrade onnxscript and onnxruntime."
        )


def _quantised_files(graph: onnx.ModelProto, portable: bool) -> Iterator[bytes]:
    """Yield the faster file first, and then the more exact one."""
    if not portable and has_token_products(graph):
        yield quantised(graph, products=True).SerializeToString()
        say("Multiplying in 8 bits loses too much, so only the weights are rounded.")
    yield quantised(graph, products=False).SerializeToString()


def _first_that_agrees(files: Iterator[bytes], model: Model[Any, Any], store: PixelStore, path: Path) -> bytes:
    names = model._task.output_names
    ours = model._outputs_of_store(store, names)
    for content in files:
        outputs = Session(content).outputs(store, names)
        theirs = {name: values.astype(ours[name].dtype) for name, values in outputs.items()}
        comparison = _compared(model._task, store, ours, theirs)
        if round(comparison.loss, 6) <= MOST_LOSS:
            say(comparison.figures)
            return content
    advice = "" if store.images.classes else ", or give labelled --images: without labels, every change is a loss"
    raise RegraftError(
        f"{path} was not written, as it loses more than one point. {comparison.figures} Leave --int8 out{advice}."
    )


def _compared(task: ImageTask, store: PixelStore, ours: ImageOutputs, theirs: ImageOutputs) -> _Comparison:
    changed = int((~task.agreement(ours, theirs)).sum())
    figures = f"The file changes the model's answer for {changed:,} of {counted(len(store), 'image')}."
    if not store.images.classes:
        return _Comparison(changed / len(store), figures)
    groups, metric = groups_of(store), task.metric_of_interval["interval"]
    before, after = (getattr(task.metrics(store.images, each, groups), metric) for each in (ours, theirs))
    loss = before - after if task.metric_is_share else (after - before) / max(before, 1e-12)
    figures += f" Its {task.metric_name} is {task.metric_text(after)}, and the model's {task.metric_text(before)}."
    return _Comparison(loss, figures)


def _description(model: Model[Any, Any]) -> dict[str, Any]:
    """Return what a program must know to use the portable file."""
    size = model._network.size
    return {
        "format": DESCRIPTION_FORMAT,
        "task": model.task,
        "size": size,
        "input": {
            "name": INPUT,
            "shape": [1, 3, size, size],
            "type": "float32",
            "colours": "RGB, from 0 to 1",
            "resizing": "the whole upright image, squeezed to the square with an antialiased bicubic filter",
        },
        "outputs": output_names(model),
        "classes": model.classes,
        "label_from": model._task.likeliest_of,  # the output whose highest column is the answer, if there is one
    }
