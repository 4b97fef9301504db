"""The objectives that pretrain an encoder, by name."""

from regraft.objectives.byol import BYOL
from regraft.objectives.cosine import CosineSoftmax
from regraft.objectives.moco import MoCo
from regraft.objectives.objective import Pretraining
from regraft.objectives.softmax import Softmax
from regraft.objectives.supcon import SupCon

OBJECTIVES: dict[str, type[Pretraining]] = {
    "softmax": Softmax,
    "cosine": CosineSoftmax,
    "supcon": SupCon,
    "moco": MoCo,
    "byol": BYOL,
}
