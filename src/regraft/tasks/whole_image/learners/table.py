"""The learners of whole images, by the family of the head that they fit."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from regraft.core.settings import FitSettings
from regraft.networks.head_names import head_family
from regraft.tasks.whole_image.learners import finetune, patches, ridge, transformer
from regraft.tasks.whole_image.learners.context import FitContext, FitResult


class HeadLearner(NamedTuple):
    fit: Callable[[FitContext], FitResult]
    defaults: Mapping[str, Any]  # for the settings that the user leaves open
    is_closed_form: bool = False  # if so, the search can improve on it


_RIDGE = HeadLearner(ridge.fit_ridge, {}, is_closed_form=True)
LEARNERS = {
    "joined": _RIDGE,
    "linear": _RIDGE,
    "patches": HeadLearner(patches.fit_patches, {}),
    "finetune": HeadLearner(finetune.fit_finetuned, finetune.DEFAULTS),
    "transformer": HeadLearner(transformer.fit_transformer, transformer.DEFAULTS),
}


def learner_for(pinned: Mapping[str, Any]) -> tuple[HeadLearner, FitSettings]:
    """Return the learner of the head that the user has chosen, and the settings with its defaults filled in."""
    learner = LEARNERS[head_family(pinned.get("head", FitSettings.head))]
    return learner, FitSettings.from_layers(learner.defaults, pinned)
