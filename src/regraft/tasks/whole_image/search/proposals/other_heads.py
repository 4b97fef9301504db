"""Another kind of model in place of the joined head: on patches, or with the encoder fine-tuned."""

from dataclasses import replace

import numpy as np

from regraft.core.settings import FitSettings
from regraft.networks.encoders.opening import open_encoder
from regraft.tasks.learner import MARGIN
from regraft.tasks.whole_image.learners import finetune
from regraft.tasks.whole_image.learners.context import FitContext, FitResult
from regraft.tasks.whole_image.learners.costs import SALIENCY_IMAGES
from regraft.tasks.whole_image.learners.patches import fit_patches, patch_size
from regraft.tasks.whole_image.learners.ridge import Candidate
from regraft.tasks.whole_image.search.proposal import Proposal, has_room_to_gain, is_clearly_higher, spare_seconds

_MOST_CLASSES_FOR_PATCHES = 20
_MOST_LABELS_FOR_PATCHES = 600
_COST_OF_COMPARING = 1.3  # patches with the memory, beside extracting them
_FILTER_SECONDS = 10.0
LABELS_TO_FINE_TUNE = 2000
_LABELS_TO_FINE_TUNE_ON_A_GPU = 300
_LEAST_PASSES_TO_FINE_TUNE = 14  # forward passes over the labels: four epochs, and scoring them
_STANDARD_ERRORS = 2  # by which another kind of model must win


def propose_patches(context: FitContext, best: Candidate) -> Proposal | None:
    """The patch head helps where the classes differ in a small detail."""
    task = context.task
    if "head" in context.pinned or not (
        task.is_single_label and context.encoder.taps and has_room_to_gain(context, best)
    ):
        return None
    if task.output_count > _MOST_CLASSES_FOR_PATCHES or len(context.train) > _MOST_LABELS_FOR_PATCHES:
        return None
    pace = (patch_size(context) / context.branch.size) ** 2.5 * context.seconds_per_image(context.branch)
    images = _COST_OF_COMPARING * len(context.train) + context.images_to_score + 2 * SALIENCY_IMAGES
    seconds = _FILTER_SECONDS + MARGIN * pace * images
    name = "looking for a small detail, patch by patch"
    return Proposal(name, seconds, lambda _: _if_better(context, best, fit_patches(context)), None, is_nested=False)


def propose_fine_tuning(context: FitContext, best: Candidate) -> Proposal | None:
    """With many labels, training the encoder's later stages can beat any head on frozen ones."""
    least = LABELS_TO_FINE_TUNE if context.fabric.device.type == "cpu" else _LABELS_TO_FINE_TUNE_ON_A_GPU
    if "head" in context.pinned or len(context.train) < least or not context.encoder.taps:
        return None
    images = _LEAST_PASSES_TO_FINE_TUNE * len(context.train) + context.images_to_score
    seconds = MARGIN * images * context.seconds_per_image(context.branch)

    def run(_: Candidate) -> Candidate | None:
        assert context.budget is not None
        settings = FitSettings.from_layers(finetune.DEFAULTS, context.pinned, {"head": "finetune"})
        budget = context.budget.less(context.budget.left - spare_seconds(context, best))
        encoder = open_encoder(replace(settings, size=context.branch.size))  # a copy, as the best still needs its own
        own = replace(context, settings=settings, encoder=encoder, run=None, budget=budget)
        return _if_better(context, best, finetune.fit_finetuned(own))

    return Proposal("training the network's later layers on your images", seconds, run, None, is_nested=False)


def _if_better(context: FitContext, best: Candidate, rival: FitResult) -> Candidate | None:
    """Compare both on the images that the rival has held out."""
    task, probe, held_out = context.task, best.with_prior(context, context.probe), rival.out_of_fold
    if held_out is None:
        return None
    places = {id(item): row for row, item in enumerate(context.train.images.items)}
    rows = np.array([places[id(item)] for item in held_out.labelled.items])
    scores = probe.fit_head(context.features(best.branches), best.kernel_weights)[1].out_of_fold[rows]
    calibration, targets = task.new_calibration(), probe.targets[rows]
    calibration.fit(scores, targets)
    outputs = {name: values.numpy() for name, values in calibration(scores).items()}
    ours, theirs = ((task.soft_targets(each) - targets).square().sum(dim=1) for each in (outputs, held_out.outputs))
    return replace(best, finished=rival) if is_clearly_higher(ours, theirs, _STANDARD_ERRORS) else None
