"""What a type checker takes a model of each task for, where a call names the task. Nothing imports this at run time."""

from regraft.tasks.anomaly.model import AnomalyModel
from regraft.tasks.detection.model import Detector
from regraft.tasks.segmentation.model import Segmenter
from regraft.tasks.whole_image.class_scores import Scores
from regraft.tasks.whole_image.classification import Prediction
from regraft.tasks.whole_image.model import Model
from regraft.tasks.whole_image.multilabel import TagPrediction, TagScores
from regraft.tasks.whole_image.regression import NumberPrediction, NumberScores

__all__ = ["AnomalyModel", "Detector", "Model", "Prediction", "Regressor", "Scores", "Segmenter", "Tagger"]

Tagger = Model[TagPrediction, TagScores]
Regressor = Model[NumberPrediction, NumberScores]
