"""The projector, losses and heads as plain modules, for people with a training loop of their own."""

from regraft.networks.heads import JoinedHead
from regraft.networks.hybrid import TransformerHead
from regraft.networks.projector import Projector
from regraft.research.objectives.byol import BYOLLoss
from regraft.research.objectives.moco import InfoNCELoss
from regraft.research.objectives.softmax import CosineClassifier
from regraft.research.objectives.supcon import SupConLoss

__all__ = ["BYOLLoss", "CosineClassifier", "InfoNCELoss", "JoinedHead", "Projector", "SupConLoss", "TransformerHead"]
