"""The settings of a segmenter."""

from dataclasses import dataclass

from regraft.core.declaring import setting
from regraft.core.settings import GraftSettings, Optimiser


@dataclass(frozen=True, kw_only=True)
class SegmentSettings(GraftSettings):
    """`fit`, for masks. `size` is the side of a square with an image's area, and an epoch is 4 crops of each tile."""

    cached_views: int | None = setting(None, "The tiles that the heads learn from.", 1, usually="40 to 160")
    folds: int = setting(5, "The heads that are trained. Each is scored on a fold that it has missed.", 2, 20)
    augment: str = setting("flip", "flip or none. Choose none where left and right matter.")
    epochs: int = 12
    batch_size: int = 8
    optimiser: Optimiser = "adamw"
    lr: float = 1e-2
    weight_decay: float = 0.05
    warmup_epochs: float = 0.5
