"""How an image is predicted, from its file to its row, by a model that gives one answer for each whole image.

1. The reader decodes the image, and resizes its whole frame to a square (`Model._rows`).
2. Each branch, which is a frozen or fine-tuned encoder, turns the square into features (`Model._outputs`).
3. The head turns the features into scores, and the task's calibration turns those into probabilities or values. The
   out-of-distribution detector compares the features with those of the training images (`Network.from_features`).
4. The task turns these outputs into a row.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from typing_extensions import TypeVar

from regraft.core.errors import RegraftError
from regraft.core.processes import process_count
from regraft.core.progress import progress
from regraft.data.folds import groups_of
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import Decoded, read_all
from regraft.data.sources import Data, open_images
from regraft.data.store import PixelStore, build_store
from regraft.data.streaming import read_in_chunks
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor, NotFiniteError, tensors
from regraft.networks.head_table import HeadSpec, build_head
from regraft.networks.heads import Head
from regraft.networks.runtime.inference import Inference
from regraft.tasks.drawing import DRAWN_SIDE
from regraft.tasks.fitted_model import FittedModel, report_unreadable, unreadable_error
from regraft.tasks.heat_maps import save_heat_map
from regraft.tasks.task import Evaluation, TaskScores
from regraft.tasks.whole_image.classification import Prediction, Scores
from regraft.tasks.whole_image.network import Network
from regraft.tasks.whole_image.out_of_distribution import OutOfDistributionDetector
from regraft.tasks.whole_image.saliency import saliency_of_store
from regraft.tasks.whole_image.task import ImageOutputs, ImageTask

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

    _task: ImageTask

    def __init__(
        self, task: ImageTask, network: Network, *, head: str, cut: str, scale: DepthScale, inference: Inference
    ) -> None:
        super().__init__(task, head, cut, scale, inference)
        self._network = network.eval().requires_grad_(False)
        # Predicting finds what `fit` has cached, but does not fill the cache with every image that it is shown.
        self._extractor = FeatureExtractor(inference, cache="read", alone=True)
        self._out_of_fold: Evaluation[ImageSet, ImageOutputs] | None = None

    def __repr__(self) -> str:
        return f"<regraft.Model: {self._task.subject}, cut at {self.cut}, head {self.head}>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickled model, like a saved one, does without the training images behind `out_of_fold`."""
        return self.__dict__ | {"_out_of_fold": None}

    def _rows(self, images: Data, draw: Path | None = None) -> Iterator[RowT]:
        return (
            self._task.row_type(name, error=outputs) if isinstance(outputs, str) else self._task.row(name, outputs)
            for name, outputs in self._each_image(open_images(images), draw)
        )

    def _each_image(self, images: ImageSet, draw: Path | None = None) -> Iterator[tuple[str, dict[str, Any] | str]]:
        """Yield each image's name with its outputs, or with the reason why it cannot be read."""
        images.warn_of_skipped()
        failures = []
        with progress("Predicting", len(images)) as advance:
            for chunk in read_in_chunks(images, self._network.size, self._scale, self._chunk_size):
                outputs = self._outputs(chunk.readable, self._extractor) if len(chunk.readable) else {}
                if draw and outputs:
                    self._draw(chunk.readable, outputs, draw)
                by_image = zip(*outputs.values(), strict=True)
                for name, error in zip(chunk.names, chunk.errors, strict=True):
                    if error:
                        failures.append(f"{name} ({error})")
                    yield name, error or dict(zip(outputs, next(by_image), strict=True))
                advance(len(chunk.names))
        report_unreadable(failures, len(images))

    def _outputs(self, store: PixelStore, extractor: FeatureExtractor) -> ImageOutputs:
        """Return the outputs for the images of one chunk."""
        network, inference = self._network, self._inference
        try:
            features = extractor(network.branches, store)
        except NotFiniteError:
            raise self._damaged() from None

        def compute(rows: np.ndarray) -> dict[str, Tensor]:
            return network.from_features([stage.to(inference.device) for stage in tensors(features, rows)])

        parts = list(inference.run(network, compute, inference.batches(np.arange(len(store)), network.size)))
        outputs = {name: torch.cat([part[name] for part in parts]).cpu().numpy() for name in parts[0]}
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise self._damaged()
        return outputs

    def _draw(self, store: PixelStore, outputs: ImageOutputs, folder: Path) -> None:
        """Write each image with its saliency map, and the answer as its caption."""
        _, maps = saliency_of_store(self._network, store, self._inference)
        originals = read_all(store.images.items, DRAWN_SIDE, self._scale, keep_aspect=True)
        for row, (item, image) in enumerate(zip(store.images.items, originals, strict=True)):
            answer = self._task.answer_text({name: values[row] for name, values in outputs.items()})
            if isinstance(image, Decoded):
                save_heat_map(image, maps[row], answer, folder, item.name)

    @property
    def _chunk_size(self) -> int:
        return _BATCHES_A_CHUNK * self._inference.workers * self._inference.batch_size(self._network.size)

    def probabilities(self, images: Data) -> np.ndarray:
        """Return the probability of each of `classes` for each image, as (images, classes).

        Raises:
            RegraftError: An image cannot be read, as every image needs a row, or the model predicts a number.
        """
        self._check_has_probabilities()
        rows = []
        for name, outputs in self._each_image(open_images(images)):
            if isinstance(outputs, str):
                raise unreadable_error(name, outputs)
            rows.append(outputs["probabilities"])
        return np.stack(rows)

    @property
    def out_of_fold(self) -> list[dict[str, Any]]:
        """The answer for each held-out training image, from a head that was fitted without it, beside its `truth`.

        Only the model that `fit` returns has these. A loaded one has none.
        """
        if self._out_of_fold is None:
            return []
        task, images, outputs = self._task, self._out_of_fold.labelled, self._out_of_fold.outputs
        records = []
        for row, (item, cell) in enumerate(zip(images.items, images.class_names(), strict=True)):
            record = task.record(
                item.name, {name: values[row] for name, values in outputs.items()} | {"unfamiliar": False}
            )
            del record["unfamiliar"], record["error"]
            records.append({"file": item.name, "truth": task.label_value(cell or "")} | record)
        return records

    def _check_has_probabilities(self) -> None:
        if "probabilities" not in self._task.output_names:
            raise RegraftError("A number has no probabilities. Its interval, from low to high, says how sure it is.")

    def _records(self, images: Data, draw: Path | None = None) -> Iterator[dict[str, Any]]:
        self._check_has_probabilities()
        return (self._task.record(name, outputs) for name, outputs in self._each_image(open_images(images), draw))

    def _outputs_of_store(self, store: PixelStore, names: Sequence[str]) -> ImageOutputs:
        """Return some of the outputs for every image. The processes of a run share the work, and the cache keeps it."""
        extractor, step, parts = FeatureExtractor(self._inference), self._chunk_size * process_count(), []
        with progress("Predicting", len(store)) as advance:
            for rows in np.split(np.arange(len(store)), range(step, len(store), step)):
                outputs = self._outputs(store.subset(rows), extractor)
                parts.append([outputs[name] for name in names])
                advance(len(rows))
        return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))

    def _evaluate(self, labelled: ImageSet | PixelStore) -> Evaluation[ImageSet, ImageOutputs]:
        store = self._store_of(labelled)
        outputs = self._outputs_of_store(store, self._task.output_names)
        return Evaluation(store.images, outputs, self._task.metrics(store.images, outputs, groups_of(store)))

    def _embeddings(self, images: ImageSet) -> tuple[PixelStore, Tensor, Tensor]:
        store = self._store_of(images)
        embeddings = torch.from_numpy(self._outputs_of_store(store, ["embedding"])["embedding"])
        return store, embeddings, self._network.ood_detector.references.cpu()

    def _store_of(self, images: ImageSet | PixelStore) -> PixelStore:
        if isinstance(images, PixelStore):
            if images.side == self._network.size:
                return images
            images = replace(images.images, skipped=())
        return build_store(images, self._network.size, self._scale)

    def _contents(self) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        network = self._network
        config = {
            "branches": [branch.to_json() for branch in network.branches],
            "head": {"name": self.head, **network.ood_detector.to_json()},
            "preprocessing": {"size": network.size, "frame": "whole", "depth": asdict(self._scale)},
        }
        return config, {_stored_name(name): tensor for name, tensor in network.state_dict().items()}

    @classmethod
    def _from_contents(
        cls, task: ImageTask, config: dict[str, Any], weights: Mapping[str, Tensor], inference: Inference
    ) -> Self:
        branches, head_name = [Branch.from_json(branch) for branch in config["branches"]], config["head"]["name"]
        head = head_on(branches, head_name, task.output_count)
        widths = [shape[0] for branch in branches for shape in branch.shapes]
        ood_detector = OutOfDistributionDetector.from_json(config["head"], widths, head.width)
        network = Network(branches, head, task.new_calibration(), ood_detector)
        names = {_stored_name(name): name for name in network.state_dict()}
        network.load_state_dict({names.get(name, name): tensor for name, tensor in weights.items()})
        scale = DepthScale.from_json(config["preprocessing"]["depth"])
        return cls(task, network, head=head_name, cut=config["cut"], scale=scale, inference=inference)


def head_on(branches: Sequence[Branch], name: str, outputs: int, drop_path: float = 0.0) -> Head:
    """Return a new head of that name that reads every stage of the branches. `drop_path` acts only in training."""
    shapes = [shape for branch in branches for shape in branch.shapes]
    return build_head(HeadSpec(name, shapes, outputs, max(branch.size for branch in branches), drop_path))


def _stored_name(name: str) -> str:
    """Return what model.safetensors calls one of a network's weights."""
    return name.removeprefix("calibration.").replace("ood_detector.", "familiarity.")
