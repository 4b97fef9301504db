"""How well each stage of an encoder serves a labelled set, by the fast probe or by one of the paper's protocols."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regraft.augment.presets import PLAIN
from regraft.data.duplicates import duplicate_groups
from regraft.data.store import PixelStore
from regraft.diagnosis.linear_evaluation import CENTRE_CROP, LinearProtocol, judge
from regraft.features.extraction import Extractor
from regraft.learners.probe import CVScore, fit_probe, tensors, verdict_of
from regraft.measure.ridge import GroupedRidgeCV
from regraft.measure.spectrum import logme
from regraft.networks.encoder import POOLED, Encoder
from regraft.runtime.inference import Inference
from regraft.runtime.processes import Fabric


class StageSurvey(NamedTuple):
    verdict: CVScore
    logme: float
    test_accuracy: float | None
    setting: dict[str, float]  # what the probe chose


@dataclass(frozen=True, eq=False)
class Survey:
    train: PixelStore
    test: PixelStore | None
    protocol: LinearProtocol | None  # None for the fast probe
    fabric: Fabric

    def extractor(self, encoder: Encoder) -> Extractor:
        """Of the pooled features, seen as this survey sees images."""
        view = CENTRE_CROP if self.protocol else PLAIN
        return Extractor(encoder, Inference.on(self.fabric.device), [POOLED], view=view)

    def __call__(self, encoder: Encoder, every_stage: bool = True) -> dict[str, StageSurvey]:
        protocol, labels, groups = self.protocol, self.train.images.labels, duplicate_groups(self.train)
        stages = encoder.stages if every_stage and (protocol is None or protocol.every_stage) else [POOLED]
        means = replace(self.extractor(encoder), stages=stages)
        extract = replace(means, pooling=protocol.pooling) if protocol else means
        features = extract(self.train)
        views = [[each] for each in features]
        if protocol and protocol.training_view:
            augmented = replace(extract, view=protocol.training_view)
            views = augmented.views(self.train, protocol.training.epochs, protocol.training.seed)
        tests = extract(self.test) if self.test is not None else [None] * len(stages)
        evidence = [logme(each, labels) for each in (features if extract == means else means(self.train))]
        results = {}
        for stage, own, own_views, test, own_evidence in zip(stages, features, views, tests, evidence, strict=True):
            verdict, accuracy, setting = (
                self._by_protocol(protocol, own_views, own, groups, test)
                if protocol
                else self._by_probe(own, groups, test)
            )
            results[stage] = StageSurvey(verdict, own_evidence, accuracy, setting)
        return results

    def _test_labels(self) -> np.ndarray:
        assert self.test is not None
        return self.test.images.labels_among(self.train.images.classes)

    def _by_probe(
        self, features: np.ndarray, groups: np.ndarray, test: np.ndarray | None
    ) -> tuple[CVScore, float | None, dict[str, float]]:
        labelled = GroupedRidgeCV(self.train.images.labels, groups, len(self.train.images.classes))
        head, ridge = fit_probe([features], labelled)
        accuracy = None
        if test is not None:
            accuracy = float((head(tensors([test])).argmax(dim=1).numpy() == self._test_labels()).mean())
        return verdict_of(ridge.held_out, ridge.error, labelled), accuracy, {"penalty": ridge.penalty}

    def _by_protocol(
        self,
        protocol: LinearProtocol,
        views: list[np.ndarray],
        plain: np.ndarray,
        groups: np.ndarray,
        test: np.ndarray | None,
    ) -> tuple[CVScore, float | None, dict[str, float]]:
        labels, accuracy = self.train.images.labels, None
        setting, verdict = protocol.choose(views, plain, labels, groups, self.fabric)
        if test is not None:
            grid = [(setting.lr, setting.weight_decay)]
            trained = protocol.train(views, labels, np.arange(len(labels)), grid, setting.batch_size, self.fabric)
            accuracy = judge(trained, test, self._test_labels(), np.arange(len(test)))[0].accuracy
        return verdict, accuracy, setting._asdict()
