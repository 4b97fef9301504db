"""How well each stage of an encoder serves a labelled set, by the fast probe or by one of the paper's protocols."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from regraft.data.folds import Folds
from regraft.data.store import PixelStore
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor, Features, tensors
from regraft.networks.augment.presets import PLAIN
from regraft.networks.encoders.encoder import POOLED, Encoder
from regraft.networks.runtime.inference import Inference
from regraft.research.diagnosis.linear_evaluation import CENTRE_CROP, LinearProtocol, score_grid
from regraft.research.measures.spectrum import logme
from regraft.tasks.whole_image.learners.probe import Probe
from regraft.tasks.whole_image.task import CVScore, ImageTask
from regraft.train.launching import Fabric


class StageScore(NamedTuple):
    held_out: CVScore
    test: float | None  # the task's main metric
    setting: dict[str, float]  # what the probe chose


@dataclass(frozen=True, eq=False, kw_only=True)
class Survey:
    """Some labelled images at one size, and the way in which features are to be scored on them."""

    task: ImageTask
    train: PixelStore
    folds: Folds
    test: PixelStore | None
    protocol: LinearProtocol | None  # None for the fast probe
    fabric: Fabric

    def features(self, branch: Branch, store: PixelStore) -> Features:
        """Return the features of the whole frame for the probe, and of the centre crop for the paper's protocols."""
        return self._extractor().augmented(branch, store, CENTRE_CROP if self.protocol else PLAIN)

    def pooled_features(self, encoder: Encoder, store: PixelStore) -> np.ndarray:
        return self.features(Branch(encoder, [POOLED]), store)[0]

    def __call__(self, encoder: Encoder, every_stage: bool = True) -> dict[str, tuple[StageScore, float]]:
        """Return each stage's score and its LogME."""
        protocol = self.protocol
        stages = encoder.stages if every_stage and (protocol is None or protocol.every_stage) else [POOLED]
        branch = Branch(encoder, stages, protocol.pooling if protocol else "mean")
        train = self.features(branch, self.train)
        tests = [None] * len(stages) if self.test is None else self.features(branch, self.test)
        if protocol is None:
            scores = list(map(self._by_probe, train, tests))
        else:
            views = [[stage] for stage in train]
            if protocol.training_view:
                training = protocol.training
                views = self._extractor().draws(
                    branch, self.train, protocol.training_view, training.epochs, training.seed
                )
            scores = [self._by_protocol(protocol, *own) for own in zip(views, train, tests, strict=True)]
        means = train if branch.pooling == "mean" else self.features(Branch(encoder, stages), self.train)
        evidence = [logme(stage, self.folds.strata) for stage in means]
        return dict(zip(stages, zip(scores, evidence, strict=True), strict=True))

    def _extractor(self) -> FeatureExtractor:
        return FeatureExtractor(Inference.on(self.fabric.device))

    def _by_probe(self, features: np.ndarray, test_features: np.ndarray | None) -> StageScore:
        probe = Probe.of(self.task, self.train.images, self.folds)
        head, fit = probe.fit_head([features])
        test_score = None
        if self.test is not None and test_features is not None:
            scores, targets = head(tensors([test_features])), self.task.targets(self.test.images)
            test_score = self.task.metric(scores, targets, np.arange(len(scores)))[0]
        return StageScore(probe.score(fit.out_of_fold, fit.error), test_score, {"penalty": fit.penalty})

    def _by_protocol(
        self, protocol: LinearProtocol, views: list[np.ndarray], plain: np.ndarray, test_features: np.ndarray | None
    ) -> StageScore:
        images, test_score = self.train.images, None
        setting, held_out = protocol.choose(views, plain, images.labels, self.folds, self.fabric)
        if self.test is not None and test_features is not None:
            grid, rows = [(setting.lr, setting.weight_decay)], np.arange(len(self.test))
            trained = protocol.train(
                views, images.labels, np.arange(len(images)), grid, setting.batch_size, self.fabric
            )
            labels = self.test.images.labels_among(images.classes)
            test_score = score_grid(trained, test_features, labels, rows, rows)[0].value
        return StageScore(held_out, test_score, setting._asdict())
