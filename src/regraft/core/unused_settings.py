"""Naming the settings that the user has given and that would change nothing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import fields

from regraft.core.errors import some
from regraft.core.progress import warn
from regraft.core.settings import EncoderSettings, FitSettings, PretrainSettings, TrainSettings

Unused = Iterator[tuple[Iterable[str], str]]  # some settings, and the choice under which they have no effect
_LOOP = {each.name for each in fields(TrainSettings)} - {each.name for each in fields(EncoderSettings)} - {"precision"}
_TRANSFORMER = ("cached_views", "drop_path", "drop_tokens", "standardise")
_OF_OBJECTIVES = {
    "cosine_scale": ("cosine",),
    "temperature": ("moco", "supcon"),
    "queue_size": ("moco", "supcon"),
    "batch_norm_splits": ("moco", "supcon"),
    "target_momentum": ("moco", "supcon", "byol"),
    "predictor": ("byol",),
    "predictor_lr_factor": ("byol",),
}
_OF_PROJECTORS = {
    "projector_hidden": ("mlp", "fc-bn-fc", "fc-relu-fc"),
    "projector_out": ("mlp", "fc-bn-fc", "fc-relu-fc", "linear"),
    "projector_count": ("mlp", "fc-bn-fc", "fc-relu-fc", "linear", "bn-relu"),
    "activation": ("mlp", "fc-relu-fc", "bn-relu"),
}


def warn_of_unused_settings(settings: TrainSettings, given: Iterable[str]) -> None:
    remaining, by_reason = set(given), defaultdict[str, list[str]](list)
    for names, reason in (*_of_heads(settings), *_of_pretraining(settings), *_of_the_loop(settings)):
        by_reason[reason] += sorted(remaining.intersection(names))
        remaining.difference_update(names)
    for reason, names in by_reason.items():
        if names:
            them = "it" if len(names) == 1 else "them"
            warn(f"{reason} has no use for {some(names, 30)}. Leave {them} out, as the result is the same.")


def _of_heads(settings: TrainSettings) -> Unused:
    if not isinstance(settings, FitSettings):
        return
    head = f"The head {settings.head}"
    if settings.head in ("joined", "linear", "patches", "memory", "whole"):
        yield {*_LOOP, *_TRANSFORMER, "holdout", "score_each_epoch"}, f"{head} is solved in one step, so it"
    if settings.head == "finetune":
        yield _TRANSFORMER, head
    elif settings.cut == "pixels":
        of_encoder = ("encoder", "scratch", "stem_stride", *(["cached_views"] if settings.cached_views else []))
        yield of_encoder, f"{head} reads the pixels, so it"


def _of_pretraining(settings: TrainSettings) -> Unused:
    if not isinstance(settings, PretrainSettings):
        return
    yield (
        [name for name, users in _OF_OBJECTIVES.items() if settings.objective not in users],
        f"The objective {settings.objective}",
    )
    has_mlp_predictor = settings.objective == "byol" and settings.predictor == "mlp"
    of_predictor = ("projector_hidden", "activation") if has_mlp_predictor else ()
    unused = [
        name for name, users in _OF_PROJECTORS.items() if settings.projector not in users and name not in of_predictor
    ]
    yield unused, f"The projector {settings.projector}"


def _of_the_loop(settings: TrainSettings) -> Unused:
    if settings.optimiser != "sgd":
        yield (
            ("nesterov",) if settings.optimiser == "lars" else ("nesterov", "momentum"),
            f"The optimiser {settings.optimiser}",
        )
    if settings.schedule != "step":
        yield ("drops",), f"The schedule {settings.schedule}"
    if not settings.warmup_epochs:
        yield ("warmup_from",), "A run without warm-up"
    if not settings.weight_decay:
        yield ("decay_norms_and_biases",), "A run without weight decay"
