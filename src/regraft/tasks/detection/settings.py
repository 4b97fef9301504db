"""The settings of a detector."""

from dataclasses import dataclass
from typing import Literal

from regraft.core.declaring import setting
from regraft.core.settings import GraftSettings, Optimiser


@dataclass(frozen=True, kw_only=True)
class DetectSettings(GraftSettings):
    """`fit`, for a detector. Its `size` is an image's longer side, and its `cut` the last frozen stage."""

    head: Literal["mask-rcnn", "faster-rcnn"] | None = setting(None, "The detector.", usually="by the annotations")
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
