"""How an image is predicted, from its file to its row, by a model that gives one answer for each whole image.

1. The reader decodes the image, and resizes its whole frame to a square (`Model.run`).
2. Each branch, which is a frozen or fine-tuned encoder, turns the square into features (`Model.chunk_outputs`).
3. The head turns the features into scores, and the task's calibration turns those into probabilities or values. The
   out-of-distribution detector compares the features with those of the training images (`Network.from_features`).
4. The task turns these outputs into a row.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from regraft.core.processes import process_count
from regraft.core.progress import progress
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.items import HeldItem
from regraft.data.images.reader import read_all
from regraft.data.sources import Data, open_images
from regraft.data.store import PixelStore, build_store
from regraft.data.streaming import read_in_chunks
from regraft.features.branch import Branch
from regraft.features.extraction import CacheUse, FeatureExtractor, NotFiniteError, tensors
from regraft.networks.encoders.model_files import with_float16_matrices
from regraft.networks.head_table import HeadSpec, build_head
from regraft.networks.heads import Head
from regraft.networks.runtime.inference import Inference
from regraft.tasks.drawing import DRAWN_SIDE, Drawing
from regraft.tasks.entry import Ability
from regraft.tasks.fitted_model import FittedModel, readable_outputs
from regraft.tasks.heat_maps import heat_map
from regraft.tasks.task import Evaluation, Outputs, TaskScores, outputs_of_row
from regraft.tasks.whole_image.class_scores import Scores
from regraft.tasks.whole_image.classification import Prediction
from regraft.tasks.whole_image.network import Network
from regraft.tasks.whole_image.out_of_distribution import OutOfDistributionDetector
from regraft.tasks.whole_image.saliency import saliency_of_store
from regraft.tasks.whole_image.task import ImageTask

RowT = TypeVar("RowT", default=Prediction)
ScoresT = TypeVar("ScoresT", bound=TaskScores, default=Scores)
_BATCHES_A_CHUNK = 8  # for each worker. More would hold more features in memory, and gain no speed.


class Model(FittedModel[RowT, ScoresT]):
    """A fitted model that gives one answer for each image. `regraft.fit` and `regraft.load` return one.

    Attributes:
        task: The kind of question that it answers, such as "classification".
        classes: The names of its classes or tags. A model of a number has none.
        cut, head: The last stage of the encoder that it reads, and the kind of head on top.
        validation, test: The scores that `fit` measured on held-out and on test images, or None.
        operating_point: With `recall` or `false_alarms`, the threshold and what to expect of it. Otherwise None.

    >>> import regraft
    >>> model = regraft.fit("photos/train", size=56)
    >>> model.classes
    ('across', 'checks', 'down')
    >>> model.predict("photos/test/down")[0].label
    'down'
    """

    task_definition: ImageTask
    network: Network
    extra_outputs = ("unfamiliar",)
    held_out: Evaluation[ImageSet] | None = None
    # Predicting finds what `fit` has cached, but does not fill the cache with every image that it is shown.
    cache: CacheUse = "read"

    def __repr__(self) -> str:
        return f"<regraft.Model: {self.task_definition.subject}, cut at {self.cut}, head {self.head}>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickled model, like a saved one, does without the training images behind `out_of_fold`."""
        return super().__getstate__() | {"held_out": None}

    def run(self, images: ImageSet, draw: bool = False) -> Iterator[Outputs | str]:
        # Looking in the cache hashes the encoder, which takes longer than a frame or a request does.
        passes_once = all(isinstance(item, HeldItem) for item in images.items)
        extractor = FeatureExtractor(self.inference, cache="none" if passes_once else self.cache, alone=True)
        for chunk in read_in_chunks(images, self.side, self.scale, self.chunk_size):
            outputs = self.chunk_outputs(chunk.readable, extractor) if len(chunk.readable) else {}
            answers = map(partial(outputs_of_row, outputs), range(len(chunk.readable)))
            results = self._with_drawings(chunk.readable, answers) if draw else answers
            yield from (error or next(results) for error in chunk.errors)

    def chunk_outputs(self, store: PixelStore, extractor: FeatureExtractor) -> Outputs:
        """Return the outputs for the images of one chunk."""
        network, inference = self.network, self.inference
        try:
            features = extractor(network.branches, store)
        except NotFiniteError:
            raise self.damaged() from None

        def compute(rows: np.ndarray) -> dict[str, Tensor]:
            return network.from_features([stage.to(inference.device) for stage in tensors(features, rows)])

        top = nn.ModuleList(part for part in network.children() if part is not network.branches)
        parts = list(inference.run(top, compute, inference.batches(np.arange(len(store)), network.size)))
        outputs = {name: torch.cat([part[name] for part in parts]).cpu().numpy() for name in parts[0]}
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise self.damaged()
        return outputs

    def _with_drawings(self, store: PixelStore, answers: Iterator[Outputs]) -> Iterator[Outputs | str]:
        """Yield each image's outputs with a drawing of its saliency map, which has the answer as its caption."""
        _, maps = saliency_of_store(self.network, store, self.inference)
        originals = read_all(store.images.items, DRAWN_SIDE, self.scale, keep_aspect=True)
        for outputs, heat, image in zip(answers, maps, originals, strict=True):
            text = self.task_definition.answer_text(outputs)
            yield image if isinstance(image, str) else outputs | {"drawing": Drawing(heat_map(image, heat, text))}

    @property
    def chunk_size(self) -> int:
        return _BATCHES_A_CHUNK * self.inference.workers * self.inference.batch_size(self.network.size)

    def probabilities(self, images: Data) -> np.ndarray:
        """Return the probability of each of `classes` for each image, as (images, classes).

        Raises:
            RegraftError: An image cannot be read, as every image needs a row, or the model predicts a number.
        """
        self.task_definition.entry.require(Ability.PROBABILITIES)
        return np.stack([readable_outputs(*each)["probabilities"] for each in self.each_image(open_images(images))])

    @property
    def out_of_fold(self) -> list[dict[str, Any]]:
        """The answer for each held-out training image, from a head that was fitted without it, beside its `truth`.

        Only the model that `fit` returns has these. A loaded one has none.
        """
        if self.held_out is None:
            return []
        task, images, outputs = self.task_definition, self.held_out.labelled, self.held_out.outputs
        records = []
        for row, (item, cell) in enumerate(zip(images.items, images.class_names(), strict=True)):
            record = task.record(item.name, outputs_of_row(outputs, row) | {"unfamiliar": False})
            del record["unfamiliar"], record["error"]
            records.append({"file": item.name, "truth": task.label_value(cell or "")} | record)
        return records

    def outputs(self, store: PixelStore, names: Sequence[str] = ()) -> Outputs:
        """Return some of the outputs for every image. The processes of a run share the work, and the cache keeps it."""
        names, store = names or self.task_definition.output_names, store_at(store, self.side)
        extractor, step, parts = FeatureExtractor(self.inference), self.chunk_size * process_count(), []
        with progress("Predicting", len(store)) as advance:
            for rows in np.split(np.arange(len(store)), range(step, len(store), step)):
                outputs = self.chunk_outputs(store.subset(rows), extractor)
                parts.append([outputs[name] for name in names])
                advance(len(rows))
        return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))

    def embeddings(self, images: ImageSet) -> tuple[PixelStore, Tensor, Tensor]:
        """Return the readable images, a vector for each to compare them by, and those of some training images."""
        store = build_store(images, self.side, self.scale)
        embeddings = torch.from_numpy(self.outputs(store, ["embedding"])["embedding"])
        return store, embeddings, self.network.ood_detector.references.cpu()

    @property
    def side(self) -> int:
        return self.network.size

    @property
    def frame(self) -> tuple[int, int]:
        return self.side, self.side

    def export_facts(self) -> dict[str, Any]:
        return {"size": self.side, "label_from": self.task_definition.label_from}

    def contents(self) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        network = self.network
        config = {
            "branches": [branch.to_json() for branch in network.branches],
            "head": {"name": self.head, **network.ood_detector.to_json()},
            "preprocessing": {"size": network.size},
        }
        weights = with_float16_matrices(network.state_dict(), "branches.")
        return config, {_stored_name(name): tensor for name, tensor in weights.items()}

    @classmethod
    def from_contents(
        cls,
        task: ImageTask,
        config: dict[str, Any],
        weights: Mapping[str, Tensor],
        scale: DepthScale,
        inference: Inference,
    ) -> Self:
        branches, head_name = [Branch.from_json(branch) for branch in config["branches"]], config["head"]["name"]
        head = head_on(branches, head_name, task.output_count)
        widths = [shape[0] for branch in branches for shape in branch.shapes]
        ood_detector = OutOfDistributionDetector.from_json(config["head"], widths, head.width)
        network = Network(branches, head, task.new_calibration(), ood_detector)
        names = {_stored_name(name): name for name in network.state_dict()}
        network.load_state_dict({names.get(name, name): tensor for name, tensor in weights.items()})
        return cls(task, network, head=head_name, cut=config["cut"], scale=scale, inference=inference)


def store_at(store: PixelStore, size: int) -> PixelStore:
    """Return the images read again at a size, exactly as `predict` would read them."""
    return store if store.side == size else build_store(replace(store.images, skipped=()), size, store.scale)


def head_on(
    branches: Sequence[Branch], name: str, outputs: int, drop_path: float = 0.0, drop_tokens: float = 0.0
) -> Head:
    """Return a new head of that name that reads every stage of the branches. Only training drops anything."""
    shapes = [shape for branch in branches for shape in branch.shapes]
    return build_head(HeadSpec(name, shapes, outputs, max(branch.size for branch in branches), drop_path, drop_tokens))


def _stored_name(name: str) -> str:
    """Return what model.safetensors calls one of a network's weights."""
    return name.removeprefix("calibration.").replace("ood_detector.", "familiarity.")
