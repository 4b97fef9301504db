"""Every setting of the commands that train. A recipe, a flag and a Python keyword share these names."""

import math
import numbers
import os
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Literal, Self

from regraft.core.budget import seconds_in
from regraft.core.errors import RegraftError, look_up, unknown

DEFAULT_ENCODER = "facebook/dinov2-small"


def within(default: Any, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True, kw_only=True)
class Settings:
    @classmethod
    def from_layers(cls, *layers: Mapping[str, Any]) -> Self:
        """Checked settings. Later layers win, and None stands for a value that was not given."""
        given = {name: value for layer in layers for name, value in layer.items() if value is not None}
        known, hints = {setting.name: setting for setting in fields(cls)}, typing.get_type_hints(cls)
        values = {}
        for name, value in given.items():
            rules = look_up("setting", name, known).metadata
            low, high = rules.get("range", (None, None))
            values[name] = rules["read"](value) if "read" in rules else _typed(name, value, hints[name])
            items = values[name] if isinstance(values[name], tuple) else (values[name],)
            if low is not None and not all(low <= item <= high for item in items):
                span = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise RegraftError(f"The setting {name} is {value}. Make it {span}.")
        return cls(**values)


def _typed(name: str, value: Any, hint: Any) -> Any:
    arguments = typing.get_args(hint)
    if type(None) in arguments:
        return _typed(name, value, arguments[0])
    if typing.get_origin(hint) is Literal:
        if value not in arguments:
            raise unknown(name, value, map(str, arguments))
        return value
    if typing.get_origin(hint) is tuple:
        if not isinstance(value, list | tuple):
            raise RegraftError(f"The setting {name} is {value!r}. Make it a list, such as [0.5, 0.75].")
        return tuple(_typed(name, item, arguments[0]) for item in value)
    accepted, wanted = _KINDS[hint]
    fits = isinstance(value, accepted) and isinstance(value, bool) == (hint is bool)
    if not fits or (isinstance(value, float) and not math.isfinite(value)):
        raise RegraftError(f"The setting {name} is {value!r}. Make it {wanted}.")
    return os.fspath(value) if hint is str else hint(value)


_KINDS: dict[type, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str | os.PathLike, "text"),
}


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Settings):
    """The settings of the training loop."""

    epochs: int = within(100, 1)
    batch_size: int = within(128, 2)  # images an optimiser step, over all processes
    accumulate: int = within(1, 1)  # parts that a batch is run in
    optimiser: Literal["sgd", "adam", "adamw", "lars"] = "sgd"
    lr: float = within(0.1, 0)
    lr_batch_size: int = within(0, 0)  # the batch that `lr` is meant for; 0 leaves it unscaled
    momentum: float = within(0.9, 0, 1)
    nesterov: bool = True
    weight_decay: float = within(0.0, 0)
    decay_norms_and_biases: bool = False
    clip_gradients: float = within(0.0, 0)  # the largest gradient norm; 0 leaves it alone
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    drops: tuple[float, ...] = within((0.6, 0.8), 0, 1)  # shares of the run at which `step` divides by ten
    warmup_epochs: float = within(0.0, 0)
    warmup_from: float = within(0.0, 0, 1)  # as a share of `lr`
    augment: str = "none"
    seed: int = within(0, 0, 2**32 - 1)
    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    compile: bool = False
    checkpoint_seconds: float = within(60.0, 0)


@dataclass(frozen=True, kw_only=True)
class EncoderSettings(Settings):
    """The settings that open an encoder."""

    encoder: str = DEFAULT_ENCODER
    scratch: bool = False
    stem_stride: Literal[1, 2, 4] | None = None  # only for a ResNet without pretrained weights
    size: int | None = within(None, 8, 4096)
    seed: int = within(0, 0, 2**32 - 1)


def _class_name(value: object) -> str:
    """A class may be called 0, which a recipe or a program gives as a number."""
    return str(value) if isinstance(value, numbers.Integral) else _typed("normal", value, str)


def _share(name: str, value: object) -> float:
    share = _typed(name, value, float)
    if not 0 < share < 1:
        example = share / 100 if 1 < share < 100 else 0.95 if name == "recall" else 0.05
        raise RegraftError(
            f"The setting {name} is {share:g}. Make it a share above 0 and below 1, such as {example:g}."
        )
    return share


@dataclass(frozen=True, kw_only=True)
class FitSettings(EncoderSettings, TrainSettings):
    """The settings of `fit` for a model that gives one answer for each whole image."""

    cut: str | None = None
    head: str = "joined"
    time: float | None = field(default=None, metadata={"read": seconds_in})
    holdout: float = within(0.2, 0, 0.9)  # the share of the labels that validates a trained head
    cached_views: int = within(8, 0)  # of each image, for a head on a frozen stage; 0 augments live
    drop_path: float = within(0.1, 0, 0.9)  # the rate of stochastic depth in a transformer head's last block
    standardise: bool = True  # whether a transformer head scales each channel of its input to mean 0 and spread 1
    score_each_epoch: bool = False  # whether a trained head's metrics are recorded after every epoch
    normal: str | None = field(default=None, metadata={"read": _class_name})
    recall: float | None = field(default=None, metadata={"read": partial(_share, "recall")})
    false_alarms: float | None = field(default=None, metadata={"read": partial(_share, "false_alarms")})

    def __post_init__(self) -> None:
        if self.recall and self.false_alarms:
            raise RegraftError(
                "--recall and --false-alarms each set the one threshold. Give one, and the report shows the other."
            )


@dataclass(frozen=True, kw_only=True)
class DetectSettings(EncoderSettings, TrainSettings):
    """The settings of `fit` for a detector. Those that are None are worked out from the data."""

    cut: str | None = None
    time: float | None = field(default=None, metadata={"read": seconds_in})
    encoder: str = "resnet18.a1_in1k"
    head: Literal["mask-rcnn", "faster-rcnn"] | None = None
    short_side: int | None = within(None, 8, 4096)
    training_short_sides: tuple[int, ...] = within((), 8, 4096)  # each training image is resized to one of them
    pyramid_width: int | None = within(None, 8, 1024)
    anchor_size: float | None = within(None, 1, 1024)
    anchor_ratios: tuple[float, ...] | None = within(None, 0.01, 100)
    proposals: int | None = within(None, 1, 10_000)
    training_proposals: int | None = within(None, 1, 20_000)
    regions: int | None = within(None, 4, 10_000)
    freeze_batch_norm: bool | None = None
    holdout: float = within(0.1, 0, 0.9)
    augment: str = "flip-scale"
    epochs: int = within(24, 1)
    batch_size: int = within(2, 2)
    optimiser: Literal["sgd", "adam", "adamw", "lars"] = "adamw"
    lr: float = within(4e-4, 0)
    weight_decay: float = within(0.05, 0)
    clip_gradients: float = within(5.0, 0)
    warmup_epochs: float = within(1.0, 0)


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(EncoderSettings, TrainSettings):
    """The settings of `pretrain`."""

    encoder: str = "resnet18.a1_in1k"
    objective: Literal["softmax", "cosine", "supcon", "moco", "byol"] = "softmax"
    projector: Literal["mlp", "none", "linear", "fc-bn-fc", "fc-relu-fc", "bn-relu"] = "mlp"
    projector_hidden: int = within(4096, 1, 65536)
    projector_out: int = within(256, 1, 65536)
    projector_count: int = within(1, 1, 16)
    activation: Literal["relu", "leaky-relu"] = "relu"
    temperature: float = within(0.07, 1e-4)
    cosine_scale: float = within(30.0, 1e-4)
    target_momentum: float = within(0.99, 0, 1)
    predictor: Literal["mlp", "linear"] = "mlp"
    predictor_lr_factor: float = within(1.0, 0)
    encoder_lr_factor: float = within(1.0, 0)
    refresh_batch_norm: bool = False  # whether the encoder's BatchNorm statistics are taken anew, on plain images
    queue_size: int = within(65536, 2)
    batch_norm_splits: int = within(8, 1)
    snapshots: int = within(10, 0)  # encoders kept along the run, for `diagnose`


@dataclass(frozen=True, kw_only=True)
class DiagnoseSettings(Settings):
    protocol: Literal["probe", "linear", "stagewise", "twelve-domain"] = "probe"
    size: int | None = within(None, 8, 4096)
    max_images: int = within(10_000, 16)  # of each set
    neighbours: int | None = within(None, 1)  # the k of feature mixtureness
    channels: str | None = None
    seed: int = within(0, 0, 2**32 - 1)
    device: str = "auto"
