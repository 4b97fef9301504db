"""The settings as Python keywords, so that a user's type checker and editor know them.

docs/settings.md describes each. None stands for a setting that is left open.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from regraft.core.files import PathLike

ClassWeight = Literal["balanced"] | Mapping[Any, float]

# From here to `FitArguments`, this file is written by `make settings`.


class TrainingKeywords(TypedDict, total=False):
    size: int | None
    seed: int | None
    device: str | None
    encoder: PathLike | None
    scratch: bool | None
    stem_stride: Literal[1, 2, 4] | None
    epochs: int | None
    batch_size: int | None
    accumulate: int | None
    optimiser: Literal["sgd", "adam", "adamw", "lars"] | None
    lr: float | None
    lr_batch_size: int | None
    momentum: float | None
    nesterov: bool | None
    weight_decay: float | None
    decay_norms_and_biases: bool | None
    clip_gradients: float | None
    schedule: Literal["cosine", "step", "constant"] | None
    drops: Sequence[float] | None
    warmup_epochs: float | None
    warmup_from: float | None
    augment: str | None
    precision: Literal["auto", "float32", "bfloat16", "float16"] | None
    compile: bool | None
    checkpoint_seconds: float | None


class FitKeywords(TrainingKeywords, total=False):
    cut: str | None
    time: str | float | None
    holdout: float | None
    head: str | None
    cached_views: int | None
    drop_path: float | None
    drop_tokens: float | None
    standardise: bool | None
    score_each_epoch: bool | None
    normal: str | int | None
    recall: float | None
    false_alarms: float | None
    most_objects: int | None
    short_side: int | None
    training_short_sides: Sequence[int] | None
    pyramid_width: int | None
    anchor_size: float | None
    anchor_ratios: Sequence[float] | None
    proposals: int | None
    training_proposals: int | None
    regions: int | None
    freeze_batch_norm: bool | None
    folds: int | None


class DistillKeywords(TrainingKeywords, total=False):
    cut: str | None
    time: str | float | None
    holdout: float | None
    latency: str | float | None
    projector: str | None
    freeze: str | None
    cached_views: int | None
    mixup: float | None


class PretrainKeywords(TrainingKeywords, total=False):
    objective: str | None
    projector: str | None
    projector_hidden: int | None
    projector_out: int | None
    projector_count: int | None
    activation: Literal["relu", "leaky-relu"] | None
    temperature: float | None
    cosine_scale: float | None
    target_momentum: float | None
    predictor: Literal["mlp", "linear"] | None
    predictor_lr_factor: float | None
    encoder_lr_factor: float | None
    refresh_batch_norm: bool | None
    queue_size: int | None
    batch_norm_splits: int | None
    snapshots: int | None


class DiagnoseKeywords(TypedDict, total=False):
    size: int | None
    seed: int | None
    device: str | None
    protocol: str | None
    max_images: int | None
    neighbours: int | None
    channels: str | None


class FitArguments(FitKeywords, total=False):
    """The settings, and the other keywords of `fit`. Its overloads share this list."""

    out: PathLike | None
    test: object
    unlabelled: object
    image_column: str | None
    label_column: str | None
    group_column: str | None
    groups: Iterable[object] | None
    class_weight: ClassWeight | None
    recipe: PathLike | None
    resume: bool
    overwrite: bool
