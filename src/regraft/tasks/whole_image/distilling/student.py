"""How a small model, the student, is made from a large one, the teacher.

1. The student's encoder learns the teacher's embeddings, through a projector that is thrown away (`train_student`).
2. A joined head on its stages is solved for the labels, and for the teacher's answers on other images (`graft_head`).
3. That head is cross-validated, and calibrated on the result.

The teacher's answers depend on every label, but its embeddings on none. So labels reach the student only through the
head, which is cheap to solve again. Each fold is scored by a head that has learnt from a surrogate teacher: a ridge
head on the real teacher's embeddings, fitted without that fold. Only images that the student's encoder has never seen
are scored, as it imitates the teacher far better on the others. The stages' weights that score an image are chosen
without it too.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.core.progress import say
from regraft.core.settings import DistillSettings
from regraft.data.folds import sample_by_class
from regraft.features.extraction import FeatureExtractor, tensors
from regraft.features.ridge import USUAL_PENALTY, GroupedRidgeCV
from regraft.networks.augment.presets import preset_named
from regraft.networks.augment.views import Viewer
from regraft.networks.encoders.encoder import PIXELS, Encoder
from regraft.networks.heads import JoinedHead, standardising_head
from regraft.networks.pooling import base_stage, joint_embedding
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.learner import MARGIN
from regraft.tasks.task import Outputs
from regraft.tasks.whole_image.distilling.transfer_set import TransferSet
from regraft.tasks.whole_image.learners.calibration import Embedded, calibrated_model
from regraft.tasks.whole_image.learners.context import SAMPLE_IMAGES, FitContext
from regraft.tasks.whole_image.learners.costs import finishing_seconds, solving_seconds
from regraft.tasks.whole_image.learners.probe import Probe
from regraft.tasks.whole_image.learners.ridge import kernel_weights
from regraft.tasks.whole_image.model import Model
from regraft.tasks.whole_image.out_of_distribution import MOST_REFERENCES as MOST_REFERENCES_OF_FIT
from regraft.train.batches import LiveViews
from regraft.train.distillation import FeatureDistillation
from regraft.train.loop import History

MOST_REFERENCES = 200  # of the out-of-distribution detector. More would take a large part of a small model's size.
_TRAINED_STAGES = 3  # the last ones, of which the pooled features are one
_MOST_ANSWERS = 2000  # of the teacher's, that the head learns from
_MOST_SURROGATE_LABELS = 1000
_FOLDS = 10
_FOLDS_OF_MANY_LABELS = 4
_MANY_LABELS = 400
_NEARLY_ALL = 0.9  # of the labels
_NEGLIGIBLE_ERROR = 0.005  # a mean square, of probabilities or standardised values


def embedding_depends_on_labels(teacher: Model[Any, Any]) -> bool:
    """Return whether the teacher's embedding is its head's, and not that of stages which no label has trained.

    A search leaves an adapted encoder out of the embedding. The first release did not, and had no `inverse_kernel`.
    """
    detector, is_alone = teacher.network.ood_detector, len(teacher.network.branches) == 1
    is_frozen = detector.inverse_kernel is None and is_alone and teacher.head in ("joined", "linear")
    return detector.compared is None and not is_frozen


def train_student(context: FitContext, transfer: TransferSet, settings: DistillSettings) -> History:
    """Train the context's encoder in place, and leave enough of the budget for `graft_head` and the report."""
    encoder, budget = context.encoder, context.budget
    if budget:
        budget = budget.less(_grafting_seconds(context, transfer))
    encoder.freeze_through(settings.freeze or _last_frozen_stage(encoder, settings))
    with seeded(settings.seed, 1):
        objective = FeatureDistillation(
            encoder,
            transfer.embeddings,
            projector=settings.projector,
            mixup=settings.mixup,
            is_pretrained=not settings.scratch,
        )
    viewer = Viewer(transfer.store, encoder.spec.size, context.fabric.device, resident=True)
    batches = LiveViews(viewer, preset_named(settings.augment), 1, settings.seed)
    batches.labels = np.arange(len(transfer.store))
    return context.loop(objective, batches, settings, budget).train()


def _last_frozen_stage(encoder: Encoder, settings: DistillSettings) -> str:
    """The first stages cost the most to train, and have the least to learn."""
    frozen = () if settings.scratch else encoder.stages[:-_TRAINED_STAGES]
    return frozen[-1] if frozen else PIXELS


def _grafting_seconds(context: FitContext, transfer: TransferSet) -> float:
    branch = context.with_spreads(context.branch)
    pace, width = context.seconds_per_image(branch), sum(shape[0] for shape in branch.shapes)
    labelled = len(context.train)
    images = labelled + min(len(transfer.rows_without_label), _MOST_ANSWERS)
    surrogates = _fold_count(labelled) * solving_seconds(min(labelled, _MOST_SURROGATE_LABELS), width)
    return finishing_seconds(context, pace) + MARGIN * pace * images + 5 * solving_seconds(images, width) + surrogates


def graft_head(context: FitContext, transfer: TransferSet, teacher: Model[Any, Any]) -> tuple[Model[Any, Any], Outputs]:
    """Return the finished student, and for its held-out images the outputs of surrogates that were fitted without them.

    `context.train` holds the labelled images of the transfer set, in its order.
    """
    task, probe, branch = context.task, context.probe, context.with_spreads(context.branch)
    answered = transfer.rows_without_label[:_MOST_ANSWERS]
    extractor = FeatureExtractor(context.inference, cache="none")
    labelled = tensors(extractor([branch], context.train))
    others = tensors(extractor([branch], transfer.store.subset(answered)))
    stages = [torch.cat(pair) for pair in zip(labelled, others, strict=True)]

    def answers_of(surrogate: _Surrogate) -> Tensor:
        return task.soft_targets(surrogate(transfer.embeddings[answered]))

    # Where nothing was held out, the confidence is still better set on images that the encoder has seen than on none.
    held_out = transfer.held_out[probe.folds.validated[transfer.held_out]]
    scored = held_out if len(held_out) else np.flatnonzero(probe.folds.validated)
    folds = [scored[rows] for rows in probe.folds.subset(scored).merged(_fold_count(len(probe.rows)))]
    surrogates = [_Surrogate(probe, transfer, fold) for fold in folds]
    surrogate_outputs = _out_of_fold_outputs(surrogates, folds, transfer)
    answers = task.soft_targets({name: values[answered] for name, values in transfer.outputs.items()})
    if _is_behind(teacher, probe, transfer, scored, surrogate_outputs):
        say("The teacher has not learnt all these labels, so its last layer is fitted to them before it teaches.")
        answers = answers_of(_Surrogate(probe, transfer, np.arange(0)))

    head, out_of_fold = standardising_head(stages, task.output_count), torch.zeros(probe.targets.shape)
    for half in range(min(2, len(folds))):
        own = np.concatenate(folds[half::2])
        if len(rest := np.setdiff1d(scored, own)):
            weights = stage_weights(head, stages, probe, rest, answers_of(_Surrogate(probe, transfer, own)), own)
            head.shares.copy_(weights)
        out_of_fold += solve_head(head, stages, probe, folds[half::2], [answers, *map(answers_of, surrogates[half::2])])
    head.shares.copy_(stage_weights(head, stages, probe, scored, answers, np.arange(0)))
    solve_head(head, stages, probe, [], [answers])

    # Stages that have learnt from labels, through the teacher's embedding, must not pass for frozen ones in turn.
    is_fair = not embedding_depends_on_labels(teacher)
    compared = [place for place, stage in enumerate(branch.stages) if stage == base_stage(stage)]

    def embedded(rows: np.ndarray) -> Embedded:
        own = [stage[rows] for stage in labelled]
        return Embedded(rows, joint_embedding([own[place] for place in compared]) if is_fair else head.embed(own))

    model, evaluation = calibrated_model(
        context,
        branches=[branch],
        head=head,
        cut=context.branch.stages[-1],
        references=embedded(sample_by_class(probe.folds.strata, MOST_REFERENCES, least_a_class=1)),
        compared=compared if is_fair else None,
        held_out=embedded(scored),
        scores=out_of_fold[scored],
        is_cross_validated=True,
    )
    model.held_out = evaluation if is_fair and len(held_out) else None
    return model, surrogate_outputs if model.held_out else {}


def _fold_count(labelled: int) -> int:
    return _FOLDS_OF_MANY_LABELS if labelled > _MANY_LABELS else _FOLDS


def stage_weights(
    head: JoinedHead, stages: list[Tensor], probe: Probe, scored: np.ndarray, answers: Tensor, left_out: np.ndarray
) -> Tensor:
    """Weigh the stages as `fit` does. Only `scored` images count, as the trained stages look too good on the others."""
    scored = scored[sample_by_class(probe.folds.strata[scored], SAMPLE_IMAGES // 2, least_a_class=1)]
    rest = np.setdiff1d(np.arange(len(stages[0])), np.concatenate([scored, left_out]))
    rest = rest[:: len(rest) // (SAMPLE_IMAGES - len(scored)) + 1]
    targets = torch.cat([probe.targets.float(), answers])
    ridge = probe.subset(scored).ridge.with_pseudo_labels(targets[rest], torch.ones(len(rest)))
    vectors = head.unit_vectors([stage[np.concatenate([scored, rest])] for stage in stages])
    return kernel_weights(torch.stack([each @ each.T for each in vectors]), ridge)


def solve_head(
    head: JoinedHead, stages: list[Tensor], probe: Probe, folds: list[np.ndarray], teachers: list[Tensor]
) -> Tensor:
    """Fit the head to the labels and the first teacher's answers, and return the labelled images' out-of-fold scores.

    Each further teacher belongs to one fold. Ridge regression treats every column of its targets by itself, so the
    teachers' answers go side by side, and one decomposition serves them all.
    """
    count, outputs = probe.targets.shape
    fold_ids = len(folds) + np.arange(count)
    for number, rows in enumerate(folds):
        fold_ids[rows] = number
    ridge = GroupedRidgeCV(probe.targets.repeat(1, len(teachers)), fold_ids, probe.weights)
    ridge = ridge.with_pseudo_labels(torch.cat(teachers, dim=1), torch.ones(len(teachers[0])))
    fit = ridge.fit(head.embed(stages), [USUAL_PENALTY])
    head.classifier.load_state_dict({"weight": fit.weight[:outputs], "bias": fit.bias[:outputs]})

    out_of_fold = torch.zeros(count, outputs)
    for rows, scores in zip(folds, fit.out_of_fold.split(outputs, dim=1)[1:], strict=True):
        out_of_fold[rows] = scores[rows]
    return out_of_fold


class _Surrogate:
    """The teacher as it would be without one fold's labels: a calibrated ridge head on its embeddings."""

    def __init__(self, probe: Probe, transfer: TransferSet, left_out: np.ndarray) -> None:
        others = probe.subset(np.setdiff1d(probe.rows, left_out)).sample(_MOST_SURROGATE_LABELS, seed=0)
        self.head, fit = others.fit_head([transfer.labelled_outputs["embedding"]])
        self.calibration = probe.task.new_calibration()
        if (validated := others.folds.validated).any():
            scores, targets = fit.out_of_fold[validated], others.targets[validated]
            self.calibration.fit(scores, targets)
            self.calibration.set_threshold(scores, targets, others.folds.groups[validated])

    def __call__(self, embeddings: Tensor) -> Outputs:
        return {name: values.numpy() for name, values in self.calibration(self.head(embeddings)).items()}


def _out_of_fold_outputs(surrogates: list[_Surrogate], folds: list[np.ndarray], transfer: TransferSet) -> Outputs:
    """Return the surrogates' outputs for their own folds, in the order of the rows."""
    embeddings = torch.from_numpy(transfer.labelled_outputs["embedding"])
    parts = [surrogate(embeddings[rows]) for surrogate, rows in zip(surrogates, folds, strict=True)]
    order = np.concatenate(folds).argsort()
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def _is_behind(
    teacher: Model[Any, Any], probe: Probe, transfer: TransferSet, rows: np.ndarray, surrogate_outputs: Outputs
) -> bool:
    """Return whether the teacher has learnt fewer labels than the surrogates, or others. They would then flatter it."""
    learnt = len(teacher.network.ood_detector.references)  # one for each of its training images, up to a limit
    if learnt not in (MOST_REFERENCES, MOST_REFERENCES_OF_FIT) and learnt < _NEARLY_ALL * len(probe.rows):
        return True
    task, targets = probe.task, probe.targets[rows]
    teacher_error = (task.soft_targets(transfer.labelled_outputs)[rows] - targets).square().mean()
    return bool(teacher_error > (task.soft_targets(surrogate_outputs) - targets).square().mean() + _NEGLIGIBLE_ERROR)
