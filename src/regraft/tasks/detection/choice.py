"""The choice between the light detector and an R-CNN, for a fit and for a stored model."""

from typing import Any

from regraft.data.objects.annotations import SceneSet
from regraft.tasks.detection.light.learner import LightLearner
from regraft.tasks.detection.light.model import LightDetector
from regraft.tasks.detection.model import Detector
from regraft.tasks.detection.settings import LIGHT, DetectSettings
from regraft.tasks.detection.task import Detection
from regraft.tasks.learner import Job, Learner


class AnyLearner:
    defaults = staticmethod(Learner.defaults)

    def __new__(cls, job: Job[DetectSettings], task: Detection, train: SceneSet) -> Any:
        if job.settings.head == LIGHT:
            return LightLearner(job, task, train)
        from regraft.tasks.detection.rcnn.learner import RcnnLearner

        return RcnnLearner(job, task, train)


class AnyDetector:
    @staticmethod
    def from_contents(task: Detection, config: dict[str, Any], *rest: Any) -> Detector:
        if config["design"]["head"] == LIGHT:
            return LightDetector.from_contents(task, config, *rest)
        from regraft.tasks.detection.rcnn.model import RcnnDetector

        return RcnnDetector.from_contents(task, config, *rest)
