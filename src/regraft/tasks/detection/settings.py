"""The settings of a detector."""

from dataclasses import dataclass
from typing import Literal

from regraft.core.declaring import setting
from regraft.core.settings import GraftSettings, Optimiser

LIGHT = "light"
MOST_OBJECTS = 6000  # in one image, as every pair of them is compared


@dataclass(frozen=True, kw_only=True)
class DetectSettings(GraftSettings):
    """`fit`, for a detector. From `short_side` to `freeze_batch_norm`, and the other defaults, are an R-CNN's."""

    head: Literal["light", "rcnn", "mask-rcnn", "faster-rcnn"] | None = setting(
        None, "The detector.", usually="`light`, unless a setting is an R-CNN's"
    )
    cached_views: int | None = setting(None, "The tiles that the light head learns from.", 1, usually="30 to 400")
    most_objects: int | None = setting(
        None, "That the light head gives for an image.", 1, MOST_OBJECTS, usually="thrice the busiest's, at least 300"
    )
    short_side: int | None = setting(None, "The most for an image's shorter side.", 8, 4096, usually="`size`")
    training_short_sides: tuple[int, ...] = setting((), "Each image draws its `short_side` from these.", 8, 4096)
    pyramid_width: int | None = setting(None, "The pyramid's channels.", 8, 1024, usually="96 on a CPU, 256 on a GPU")
    anchor_size: float | None = setting(
        None,
        "The finest level's. Each further level doubles it.",
        1,
        1024,
        usually="by the smallest objects",
    )
    anchor_ratios: tuple[float, ...] | None = setting(
        None, "Height over width.", 0.01, 100, usually="the objects' 10%, 50% and 90% quantiles"
    )
    proposals: int | None = setting(None, "Those that reach the box head.", 1, 10_000, usually="by the busy images")
    training_proposals: int | None = setting(None, "Those kept in training.", 1, 20_000, usually="twice `proposals`")
    regions: int | None = setting(None, "Those that the box head trains on.", 4, 10_000, usually="by the busy images")
    freeze_batch_norm: bool | None = setting(
        None, "Whether a pretrained BatchNorm stays as it is.", usually="below 16 images a process"
    )
    augment: str = setting("flip-scale", "flip-scale, flip, scale or none. Choose scale where left and right matter.")
    encoder: str = "resnet18.a1_in1k"
    holdout: float = 0.1
    epochs: int = 24
    batch_size: int = 2
    optimiser: Optimiser = "adamw"
    lr: float = 4e-4
    weight_decay: float = 0.05
    clip_gradients: float = 5.0
    warmup_epochs: float = 1.0
