"""The settings of the commands that train. After a change, `make settings` updates the keywords and the manual."""

import numbers
from dataclasses import dataclass
from functools import partial
from typing import Literal

from regraft.core.budget import latency_in, seconds_in
from regraft.core.declaring import Settings, setting, typed
from regraft.core.errors import RegraftError

DEFAULT_ENCODER = "facebook/dinov2-small"
DEFAULT_STUDENT = "mobilenetv3_large_100.ra_in1k"
Optimiser = Literal["sgd", "adam", "adamw", "lars"]
_OWN = "by head or objective"


def _class_name(value: object) -> str:
    """A class may be called 0, which a recipe or a program gives as a number."""
    return str(value) if isinstance(value, numbers.Integral) else typed("normal", value, str)


def _share(name: str, value: object) -> float:
    share = typed(name, value, float)
    if not 0 < share < 1:
        example = share / 100 if 1 < share < 100 else 0.95 if name == "recall" else 0.05
        raise RegraftError(
            f"The setting {name} is {share:g}. Make it a share above 0 and below 1, such as {example:g}."
        )
    return share


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """Every command that runs a network."""

    size: int | None = setting(None, "The side of the square that images are resized to.", 8, 4096, flag="PX")
    seed: int = setting(0, "The seed of every random choice.", 0, 2**32 - 1, flag="N")
    device: str = setting("auto", "Where to run: auto, cpu, cuda, cuda:1 or mps.", flag="NAME")


@dataclass(frozen=True, kw_only=True)
class EncoderSettings(RunSettings):
    """The encoder of `fit`, `distill` and `pretrain`."""

    encoder: str = setting(DEFAULT_ENCODER, "A timm or hub name, what regraft wrote, or a checkpoint.", flag="NAME")
    scratch: bool = setting(False, "Keep the encoder's architecture, and drop its weights.", flag="")
    stem_stride: Literal[1, 2, 4] | None = setting(None, "The stride of the stem of a ResNet from scratch.")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(EncoderSettings):
    """The training loop."""

    epochs: int = setting(100, "Passes over the images.", 1, flag="N", usually="100; `finetune` 20, transformers 50")
    batch_size: int = setting(128, "Images a step, over all processes.", 2, flag="N", usually="128, 16, 64 for those")
    accumulate: int = setting(1, "The parts that a batch is run in, to save memory.", 1)
    optimiser: Optimiser = setting("sgd", "Adam's weight decay is in the gradient, and AdamW's is not.", usually=_OWN)
    lr: float = setting(0.1, "The peak learning rate.", 0, usually=_OWN)
    lr_batch_size: int = setting(0, "The batch that `lr` is meant for. 0 leaves the rate unscaled.", 0, usually=_OWN)
    momentum: float = setting(0.9, "The momentum of SGD and LARS.", 0, 1)
    nesterov: bool = setting(True, "Whether SGD's momentum is Nesterov's.")
    weight_decay: float = setting(0.0, "The weight decay.", 0, usually=_OWN)
    decay_norms_and_biases: bool = setting(False, "Whether norms and biases decay too.")
    clip_gradients: float = setting(0.0, "The largest gradient norm. 0 leaves it alone.", 0, usually=_OWN)
    schedule: Literal["cosine", "step", "constant"] = setting("cosine", "How the rate falls.")
    drops: tuple[float, ...] = setting((0.6, 0.8), "The shares of the run at which `step` divides by ten.", 0, 1)
    warmup_epochs: float = setting(0.0, "A linear warm-up, for at most a fifth of the run.", 0, usually=_OWN)
    warmup_from: float = setting(0.0, "The share of the rate that the warm-up starts from.", 0, 1)
    augment: str = setting("none", "A [preset](pretraining.md#augmentation).", usually=_OWN)
    precision: Literal["auto", "float32", "bfloat16", "float16"] = setting("auto", "See [machines](machines.md).")
    compile: bool = setting(False, "Whether to train through `torch.compile`.")
    checkpoint_seconds: float = setting(60.0, "The time between checkpoints.", 0)


@dataclass(frozen=True, kw_only=True)
class GraftSettings(TrainSettings):
    """`fit` and `distill`."""

    cut: str | None = setting(None, "The stage to cut at, such as layer3 or block9, or pixels.", flag="STAGE")
    time: float | None = setting(None, "Take up to this long, such as 90s or 10m.", flag="LENGTH", read=seconds_in)
    holdout: float = setting(0.2, "The share of the images that a trained network is not shown, but scored on.", 0, 0.9)


@dataclass(frozen=True, kw_only=True)
class FitSettings(GraftSettings):
    """`fit`, for classes, tags, numbers and defects."""

    head: str = setting("joined", "joined, linear, patches, finetune, or one like vit-4/2 or cct-2/3x1.", flag="NAME")
    cached_views: int = setting(8, "The views of each image that a transformer trains on. 0 augments live.", 0)
    drop_path: float = setting(0.1, "The chance that training skips a transformer head's last block.", 0, 0.9)
    drop_tokens: float = setting(0.0, "The share of a transformer head's tokens that training leaves out.", 0, 0.99)
    standardise: bool = setting(True, "Whether a transformer head scales its input's channels to mean 0, spread 1.")
    score_each_epoch: bool = setting(False, "Whether `metrics.jsonl` gets a head's metrics, which steer nothing.")
    normal: str | None = setting(
        None, "The class that needs no attention, if it is not good, ok or normal.", flag="CLASS", read=_class_name
    )
    recall: float | None = setting(
        None, "The share of the other classes to catch, such as 0.95.", flag="SHARE", read=partial(_share, "recall")
    )
    false_alarms: float | None = setting(
        None, "The share of the normal class that may be flagged.", flag="SHARE", read=partial(_share, "false_alarms")
    )

    def __post_init__(self) -> None:
        if self.recall and self.false_alarms:
            raise RegraftError(
                "--recall and --false-alarms each set the one threshold. Give one, and the report shows the other."
            )


@dataclass(frozen=True, kw_only=True)
class DistillSettings(GraftSettings):
    """`distill`, where the encoder is the student's."""

    latency: float | None = setting(
        None, "The most that an image may take on one core, such as 10ms.", flag="LENGTH", read=latency_in
    )
    projector: Literal["none", "linear", "mlp"] = setting("mlp", "What lies between the student and the teacher.")
    freeze: str | None = setting(None, "The last stage that is not trained.", usually="all but the last two maps")
    cached_views: int = setting(2, "Fixed crops of each image for the teacher.", 0, 100, usually="2; with `time`, 16")
    mixup: float = setting(0.5, "The largest share of another image that is blended into each.", 0, 0.5)
    encoder: str = DEFAULT_STUDENT
    augment: str = "gentle-crop"
    epochs: int = 8
    batch_size: int = 16
    optimiser: Optimiser = "adamw"
    lr: float = 2e-3
    weight_decay: float = 0.05
    warmup_epochs: float = 1.0


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(TrainSettings):
    """`pretrain`."""

    objective: Literal["softmax", "cosine", "supcon", "moco", "byol"] = setting(
        "softmax", "What to learn. MoCo and BYOL need no labels.", flag="NAME"
    )
    projector: Literal["mlp", "none", "linear", "fc-bn-fc", "fc-relu-fc", "bn-relu"] = setting(
        "mlp", "The layers that are used only in training.", flag="NAME"
    )
    projector_hidden: int = setting(4096, "The projector's hidden width.", 1, 65536, usually="4096; MoCo 2048")
    projector_out: int = setting(256, "The projector's output width.", 1, 65536, usually="256; MoCo 128")
    projector_count: int = setting(1, "How many projectors are stacked.", 1, 16)
    activation: Literal["relu", "leaky-relu"] = setting("relu", "That of the projector and the predictor.")
    temperature: float = setting(0.07, "That of MoCo and SupCon.", 1e-4, usually="0.07; MoCo v2 0.2")
    cosine_scale: float = setting(30.0, "The factor on the cosine softmax's logits.", 1e-4)
    target_momentum: float = setting(
        0.99, "That of MoCo, SupCon and BYOL.", 0, 1, usually="0.99; under 2,000 steps, 1 − 20 / steps, at least 0.9"
    )
    predictor: Literal["mlp", "linear"] = setting("mlp", "BYOL's predictor.", usually="linear without an MLP projector")
    predictor_lr_factor: float = setting(1.0, "The predictor's multiple of `lr`.", 0, usually="10")
    encoder_lr_factor: float = setting(
        1.0, "The encoder's multiple of `lr`.", 0, usually="1 with `scratch` or `lr`; else 0.1, or a transformer's 0.02"
    )
    refresh_batch_norm: bool = setting(
        False, "Whether BatchNorm ends with the statistics of plain images.", usually="for MoCo, SupCon and BYOL"
    )
    queue_size: int = setting(65536, "The most keys in the queue of MoCo and SupCon.", 2)
    batch_norm_splits: int = setting(8, "The parts of a batch that MoCo and SupCon normalise apart.", 1)
    snapshots: int = setting(10, "At how many points of the run, its end included, the encoder is kept.", 0)
    encoder: str = "resnet18.a1_in1k"


@dataclass(frozen=True, kw_only=True)
class DiagnoseSettings(RunSettings):
    """`diagnose`."""

    protocol: Literal["probe", "linear", "stagewise", "twelve-domain"] = setting(
        "probe", "How stages are scored. The probe is fast.", flag="NAME"
    )
    max_images: int = setting(10_000, "The most images of each set, evenly over the classes.", 16, flag="N")
    neighbours: int | None = setting(
        None, "The k of feature mixtureness.", 1, flag="K", usually="a fifth of the classes, at most 20"
    )
    channels: str | None = setting(None, "Draw what excites these channels, as in layer4:0,17.", flag="STAGE:N,N")
