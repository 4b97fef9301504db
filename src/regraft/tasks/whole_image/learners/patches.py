"""`--head patches`: a classifier for classes that differ in a small detail, which it finds from their labels alone.

Each class gets a matched filter (`patch_bags.py`). An image's highest responses to them are its features, and a ridge
regression weighs those. It is fitted to responses of filters that have not seen the image.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from regraft.core.errors import RegraftError
from regraft.core.progress import progress
from regraft.data.folds import sample_by_class
from regraft.data.store import build_store, typical_side
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor, tensors
from regraft.networks.encoders.opening import resized_encoder
from regraft.networks.patches import PatchHead, centred_patches, joined_maps, patch_stages, top_mean
from regraft.networks.pooling import joint_embedding
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.patch_bags import Background, Bags, MatchedFilters
from regraft.tasks.whole_image.learners.calibration import Embedded, calibrated_model
from regraft.tasks.whole_image.learners.context import FitContext, FitResult
from regraft.tasks.whole_image.model import head_on
from regraft.tasks.whole_image.out_of_distribution import MOST_REFERENCES

MOST_CLASSES = 50
_FOLDS = 5
_MOST_BAGS_A_FILTER = 100
_IMAGES_AT_ONCE = 32


def patch_size(context: FitContext) -> int:
    """Return the side at which the patches are read: twice the encoder's if the images have that much detail."""
    encoder = context.encoder
    factor = 2 if typical_side(context.train.images) >= 1.75 * encoder.spec.size else 1.5
    return context.settings.size or encoder.scaled_size(factor)


def fit_patches(context: FitContext) -> FitResult:
    task, settings = context.task, context.settings
    if not task.is_single_label or task.output_count > MOST_CLASSES:
        raise RegraftError(f"The head patches is for up to {MOST_CLASSES} classes, one an image. Leave --head out.")
    encoder = resized_encoder(context.encoder, settings, patch_size(context))
    branch = Branch(encoder, patch_stages(encoder, settings.cut), "map")
    with seeded(0):
        head = cast(PatchHead, head_on([branch], "patches", task.output_count).requires_grad_(False))
    bags, embeddings = _bags(context, branch, head.side)
    responses = _fit_filters(context, bags, head)

    # A filter that responds less to its own class has found nothing. Its weight would fit, and flatter, chance.
    is_own = context.probe.targets.float()
    has_found = (responses * is_own).sum(dim=0) / is_own.sum(dim=0).clamp(min=1) > responses.mean(dim=0)
    scales = has_found / (responses.std(dim=0, correction=0) + 1e-6) / task.output_count**0.5
    fit = context.probe.ridge.fit(responses * scales)
    head.classifier.load_state_dict({"weight": fit.weight * scales, "bias": fit.bias})
    references = sample_by_class(context.folds.strata, MOST_REFERENCES, least_a_class=1)
    validated = np.flatnonzero(context.folds.validated)
    model, out_of_fold = calibrated_model(
        replace(context, settings=replace(settings, head="patches")),
        branches=[branch],
        head=head,
        cut=branch.stages[-1],
        references=Embedded(references, embeddings[references]),
        compared=list(range(len(branch.stages))),
        held_out=Embedded(validated, embeddings[validated]),
        scores=fit.out_of_fold[validated],
        is_cross_validated=True,
    )
    return FitResult(
        model=model,
        out_of_fold=out_of_fold,
        stage_scores=context.stage_scores(context.sample),
        frozen_features=context.features([context.branch]),
    )


def _bags(context: FitContext, branch: Branch, side: int) -> tuple[Bags, Tensor]:
    """Return the patches of the training images, and an embedding of each image."""
    store = build_store(replace(context.train.images, skipped=()), branch.size, context.train.scale)
    extractor, embeddings = FeatureExtractor(context.inference), []

    def each_image() -> Iterator[Tensor]:
        with progress("Extracting patches", len(store)) as advance:
            for rows in np.split(np.arange(len(store)), range(_IMAGES_AT_ONCE, len(store), _IMAGES_AT_ONCE)):
                maps = tensors(extractor([branch], store.subset(rows)))
                embeddings.append(joint_embedding(maps))
                yield from centred_patches(joined_maps(maps, side))
                advance(len(rows))

    bags = Bags(each_image(), [side**2] * len(store), [shape[0] for shape in branch.shapes])
    return bags, torch.cat(embeddings)


def _fit_filters(context: FitContext, bags: Bags, head: PatchHead) -> Tensor:
    """Set the head's filters, and return each image's out-of-fold responses to them, as (images, classes)."""
    labels, folds = context.probe.targets.argmax(dim=1).numpy(), context.folds.merged(_FOLDS)
    sample = bags.sample(np.arange(len(bags)), context.settings.seed)
    memory, background = sample.coreset(context.settings.seed), Background.of(sample.patches)
    kept = [
        ~np.isin(np.arange(len(bags)), held_out) for held_out in (*folds, np.empty(0, int))
    ]  # the last fit keeps all

    # For each fit, how far each patch is from those of the other classes.
    taught = sample_by_class(labels, _MOST_BAGS_A_FILTER * context.task.output_count, least_a_class=1)
    novelties = {}
    with progress("Comparing patches", len(taught)) as advance:
        for row in taught.tolist():
            nearest = memory.nearest_by_image(bags[row], len(bags))
            others = (torch.from_numpy(own & (labels != labels[row])) for own in kept)
            novelties[row] = [nearest.where(own, torch.inf).amin(dim=1).nan_to_num(posinf=0) for own in others]
            advance(1)

    responses = torch.zeros(context.probe.targets.shape)
    for fit, is_kept in enumerate(kept):
        filters = MatchedFilters(background.less(sample.patches[~is_kept[sample.owners]]))
        weight, bias = torch.zeros_like(head.filters.weight), torch.zeros_like(head.filters.bias)
        for label in np.unique(labels[taught[is_kept[taught]]]):
            rows = [row for row in novelties if is_kept[row] and labels[row] == label]
            weight[label], bias[label] = filters.fit((bags[row] for row in rows), [novelties[row][fit] for row in rows])
        for row in np.flatnonzero(~is_kept).tolist():
            responses[row] = top_mean(bags[row] @ weight.T + bias, dim=0)
    head.filters.load_state_dict({"weight": weight * bags.scales, "bias": bias})
    return responses
