"""The patch head in place of the joined one, for classes that differ in a small detail."""

from dataclasses import replace

import numpy as np
import torch

from regraft.learners.context import FitContext
from regraft.learners.costs import MARGIN, SALIENCY_IMAGES
from regraft.learners.patches import fit_patches, patch_size
from regraft.learners.ridge import Candidate
from regraft.runtime.processes import broadcast
from regraft.search.proposal import Proposal, is_clearly_worse

_MOST_CLASSES = 20
_MOST_IMAGES = 600
_COST_OF_COMPARING = 1.3  # patches with the memory, beside extracting them
_FILTER_SECONDS = 10.0


def propose(context: FitContext, best: Candidate) -> Proposal | None:
    task = context.task
    if "head" in context.pinned or not (task.likeliest_of and context.encoder.taps):
        return None
    if task.output_count > _MOST_CLASSES or len(context.train) > _MOST_IMAGES or not task.has_room_to_gain(best.score):
        return None
    pace = (patch_size(context) / context.branch.size) ** 2.5 * context.seconds_per_image(context.branch)
    images = _COST_OF_COMPARING * len(context.train) + context.images_to_score + 2 * SALIENCY_IMAGES
    seconds = _FILTER_SECONDS + MARGIN * pace * images
    return Proposal("looking for a small detail, patch by patch", seconds, lambda: _run(context, best), None)


def _run(context: FitContext, best: Candidate) -> Candidate | None:
    result, probe = fit_patches(context), best.probe
    assert result.out_of_fold is not None
    scores = torch.zeros(probe.targets.shape)
    scores[probe.folds.validated] = torch.from_numpy(np.log(result.out_of_fold.outputs["probabilities"] + 1e-12))
    if not broadcast(is_clearly_worse(probe, best.out_of_fold, scores, standard_errors=2)):
        return None
    return replace(best, out_of_fold=scores, score=probe.score(scores, best.score.error), finished=result)
