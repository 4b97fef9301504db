"""The projector, losses and heads as plain modules, for people with a training loop of their own."""

from regraft.models.heads import JoinedHead
from regraft.models.hybrid import TransformerHead
from regraft.models.projector import Projector
from regraft.objectives.byol import BYOLLoss
from regraft.objectives.cosine import CosineClassifier
from regraft.objectives.moco import InfoNCELoss
from regraft.objectives.supcon import SupConLoss

__all__ = ["BYOLLoss", "CosineClassifier", "InfoNCELoss", "JoinedHead", "Projector", "SupConLoss", "TransformerHead"]
