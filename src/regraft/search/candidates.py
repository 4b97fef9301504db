"""The ways of fitting a head, and the last steps that they all go through."""

import numpy as np
import torch

from regraft.data.duplicates import duplicate_groups, linked
from regraft.measure.scores import calibrating_factor
from regraft.models.classifier import Classifier
from regraft.models.judging import Judged
from regraft.models.model import Model
from regraft.models.out_of_distribution import OutOfDistributionDetector
from regraft.search.finetune import FINETUNE
from regraft.search.joined import JOINED
from regraft.search.task import Graft, Task
from regraft.search.transformer import TRANSFORMER

CANDIDATES = {"linear": JOINED, "joined": JOINED, "finetune": FINETUNE, "transformer": TRANSFORMER}
_CALIBRATION_IMAGES = 2000


def finished_model(task: Task, graft: Graft) -> tuple[Model, Judged | None]:
    """A model whose confidence and sense of the unfamiliar are set on held-out images, and its guesses for those."""
    classes, familiarity = (
        task.train.images.classes,
        OutOfDistributionDetector(graft.references.embeddings, graft.compared),
    )
    store, embeddings = graft.held_out or graft.references
    rows = np.arange(0, len(store), len(store) // _CALIBRATION_IMAGES + 1)
    groups = duplicate_groups(store.subset(rows), graft.references.store, task.train)
    trained = np.arange(len(groups) - len(task.train), len(groups))
    _, firsts, places = np.unique(task.groups, return_index=True, return_inverse=True)
    groups = linked(groups, trained, trained[firsts[places]])
    own, theirs = torch.from_numpy(groups[: trained[0]]).tensor_split([len(rows)])
    familiarity.calibrate(embeddings[rows], own[:, None] == theirs)

    classifier = Classifier(graft.branches, task.settings.head, graft.head, familiarity).requires_grad_(False)
    model = Model(classifier, classes, graft.cut, task.train.scale, task.inference)
    if graft.logits is None:
        return model, None
    labels = torch.from_numpy(store.images.labels_among(classes))
    classifier.logit_factor.fill_(calibrating_factor(graft.logits[labels >= 0], labels[labels >= 0]))
    judged = Judged.of_logits(store.images, classes, graft.logits * classifier.logit_factor)
    model.validation = judged.scores()
    return model, judged
