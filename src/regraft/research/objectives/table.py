"""The objectives that pretrain an encoder, by name."""

from regraft.research.objectives.byol import BYOL
from regraft.research.objectives.moco import MoCo
from regraft.research.objectives.pretraining import Pretraining
from regraft.research.objectives.softmax import CosineSoftmax, Softmax
from regraft.research.objectives.supcon import SupCon

OBJECTIVES: dict[str, type[Pretraining]] = {
    "softmax": Softmax,
    "cosine": CosineSoftmax,
    "supcon": SupCon,
    "moco": MoCo,
    "byol": BYOL,
}
