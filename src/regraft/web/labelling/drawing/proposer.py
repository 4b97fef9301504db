"""Proposing boxes: one head of the light detector, which trains a little further after each finished image."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torchvision.ops import box_convert, box_iou

from regraft.core.settings import FitSettings
from regraft.data.images.files import UnreadableError
from regraft.data.images.items import FileItem
from regraft.data.objects.annotations import Annotation, Scene, SceneSet
from regraft.data.store import build_store
from regraft.features.tile_views import Placement, TileViews, encoded_views
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.detection.counting import LEAST_THRESHOLD, USUAL_THRESHOLD
from regraft.tasks.detection.entry import DETECTION
from regraft.tasks.detection.light.crops import CropBatches
from regraft.tasks.detection.light.loss import LightLoss
from regraft.tasks.detection.light.network import LightNetwork
from regraft.tasks.detection.light.views import objects_in, placements_for, size_for, tiling_for
from regraft.tasks.detection.model import detection
from regraft.tasks.fitted_model import FittedModel
from regraft.train.launching import launch
from regraft.train.loop import Loop
from regraft.web.labelling.drawing.box_file import BoxFile
from regraft.web.labelling.drawing.frames import KEPT_FRAMES, Frames, set_of

_MOST_IMAGES = 24  # that are trained on: the latest with each class, and then the latest of all
_VIEWS_AN_IMAGE = 2
_EPOCHS_AN_IMAGE, _EPOCHS_TO_START, _MOST_EPOCHS = 5, 3, 20
_SPARE_CLASSES = 8  # outputs for classes that are yet to come
_MOST_RESIZING = 1.5  # by which the objects may call for another resolution, before the head starts again
_MOST_OBJECTS = 300
_THRESHOLDS = np.linspace(LEAST_THRESHOLD, 0.9, 41)
_PULL = 50  # towards the usual threshold: a step of 0.2 must save two corrections
_JUDGED_IMAGES = 6
_SAME_IOU = 0.5


class _Learnt(NamedTuple):
    scene: Scene
    placements: list[Placement]
    views: TileViews


class _PausingLoss(LightLoss):
    def __init__(self, heads: nn.ModuleList, pause: Callable[[], None]) -> None:
        super().__init__(heads, mirrors=True)
        self.pause = pause

    def after_step(self, progress: float) -> None:
        self.pause()


class Proposer:
    """A fitted `model` proposes the classes that it knows, and the head the others."""

    def __init__(self, boxes: BoxFile, settings: FitSettings, model: FittedModel[Any, Any] | None) -> None:
        self._boxes, self._settings, self._model = boxes, settings, model
        self._fabric = launch(settings.device)
        with boxes.lock:
            self._spelt = {name: boxes.add_class(name) for name in (model.classes if model else ())}
        self._by_model = lru_cache(maxsize=KEPT_FRAMES)(self._models_objects)
        self._size = 0  # that images are read at, once there is a head
        self._room = 0  # for classes, in that head
        self._rounds = 0  # of training that it has had
        self._classes: list[str] = []
        self._learnt: dict[int, _Learnt] = {}
        self._candidates: dict[int, list[Annotation]] = {}  # of each image, from before the head had learnt it

    def prepare(self, image: int) -> None:
        with self._boxes.lock:
            item = self._boxes.item(image)
        self._by_model(item)
        if self._size:
            self._frames.of(item)

    def offer(self, image: int) -> dict[str, Any] | None:
        with self._boxes.lock:
            if image in self._boxes.done or not (self._model or self._rounds):
                return None
            item, size, classes = self._boxes.item(image), self._boxes.size(image), self._boxes.classes
        objects = list(self._by_model(item))
        if self._rounds:
            threshold, self._candidates[image] = self._threshold(), self._found(item, size)
            objects += [own for own in self._candidates[image] if own.score >= threshold]
        usable = [own for own in objects if own.label in classes and min(own.box[2:]) >= 1]
        return {"boxes": [{"label": own.label, "box": own.box} for own in usable]}

    def learn(self, pause: Callable[[], None]) -> bool:
        scenes = self._scenes()
        classes = list(dict.fromkeys(own.label for scene in scenes.values() for own in scene.targets))
        if set(classes) <= set(self._spelt.values()):
            self._size = self._rounds = 0
            return False
        with self._boxes.lock:
            train = SceneSet(set_of(*map(self._boxes.item, scenes)), list(scenes.values()), {}, has_masks=False)
        self._classes += [name for name in classes if name not in self._classes]
        size = self._settings.size or size_for(train, has_time=False)
        if len(self._classes) > self._room or not self._size / _MOST_RESIZING < size < self._size * _MOST_RESIZING:
            self._start(train, size)
        known = {image: own.scene for image, own in self._learnt.items()}
        if known == scenes:
            return False
        self._learnt = {image: own for image, own in self._learnt.items() if scenes.get(image) == own.scene}
        news = [row for row, image in enumerate(scenes) if image not in self._learnt]
        for row in news:
            pause()
            self._learnt[train.scenes[row].id] = self._encoded(train.subset(np.array([row])))
        epochs = _EPOCHS_AN_IMAGE * max(1, len(news)) + (0 if self._rounds else _EPOCHS_TO_START)
        self._train(min(epochs, _MOST_EPOCHS), pause)
        return True

    def _scenes(self) -> dict[int, Scene]:
        boxes = self._boxes
        with boxes.lock:
            latest = [image for image in reversed(boxes.done) if image not in boxes.held_out]
            labels = {image: {own["label"] for own in boxes.view(image)["boxes"]} for image in latest}
        with_class = {name: image for image in reversed(latest) for name in sorted(labels[image])}
        scenes = {}
        for image in list(dict.fromkeys([*with_class.values(), *latest]))[:_MOST_IMAGES]:
            with boxes.lock, suppress(UnreadableError):
                scenes[image] = boxes.scene(image)
        return scenes

    def _start(self, train: SceneSet, size: int) -> None:
        self._frames = Frames(self._settings, self._boxes.folder.scale, lambda stride: tiling_for(train, size, stride))
        self._size, self._room, self._rounds = size, len(self._classes) + _SPARE_CLASSES, 0
        self._learnt, self._candidates = {}, {}
        with seeded(0):
            self._network = LightNetwork(self._frames.branch, self._room, 1, _MOST_OBJECTS).eval()

    def _encoded(self, one: SceneSet) -> _Learnt:
        branch, scene, store = self._frames.branch, one.scenes[0], build_store(one.images, 8, self._boxes.folder.scale)
        frames, settings = [branch.tiling.frame(store.aspects[0])], DETECTION.settings({"seed": scene.id})
        placements = placements_for(one, np.zeros(_VIEWS_AN_IMAGE, int), frames, branch.branch.size, settings)
        return _Learnt(scene, placements, encoded_views(store, placements, branch, self._frames.inference))

    def _train(self, epochs: int, pause: Callable[[], None]) -> None:
        """Train a copy of the head, as the head itself goes on making offers meanwhile."""
        learnt, heads = list(self._learnt.values()), deepcopy(self._network.heads)
        views = TileViews(*map(np.concatenate, zip(*(own.views for own in learnt), strict=True)))
        objects = [objects_in(each, own.scene, self._classes, False) for own in learnt for each in own.placements]
        if not self._rounds:
            heads[0].mean[:], heads[0].scale[:] = views.standardising()
        settings = replace(DETECTION.settings({"seed": self._rounds}), epochs=epochs)
        batches = CropBatches(views, objects, [np.ones(len(objects), bool)], settings, self._fabric.device)
        Loop(_PausingLoss(heads, pause), batches, settings, self._fabric).train()
        self._network.heads.load_state_dict(heads.state_dict())
        self._rounds += 1

    def _models_objects(self, item: FileItem) -> list[Annotation]:
        for outputs in self._model.run(set_of(item)) if self._model else ():
            if not isinstance(outputs, str):
                return [own._replace(label=self._spelt[own.label]) for own in outputs["objects"]]
        return []

    def _found(self, item: FileItem, size: tuple[int, int]) -> list[Annotation]:
        pixels, patches = self._frames.of(item)
        (found,) = self._frames.inference.run(
            self._network, lambda maps: self._network.found(pixels, 0, maps), [patches.permute(0, 2, 3, 1)]
        )
        scores, places = found["class_scores"][0, :, : len(self._classes)].max(dim=1)
        corners = found["all_boxes"][0].cpu().numpy() * np.tile(np.divide(size, pixels.shape[:1:-1]), 2)
        return [
            detection(self._classes[place], own, None, score)
            for own, score, place in zip(corners.tolist(), scores.tolist(), places.tolist(), strict=True)
            if score >= LEAST_THRESHOLD and self._classes[place] not in self._spelt.values()
        ]

    def _threshold(self) -> float:
        """Return the score that would have left the fewest corrections on the last few finished images."""
        corrections = _PULL * (_THRESHOLDS - USUAL_THRESHOLD) ** 2
        for image in [image for image in self._learnt if self._candidates.get(image)][-_JUDGED_IMAGES:]:
            found, kept = self._candidates[image], self._learnt[image].scene.targets
            corners = (torch.tensor([own.box for own in each]).reshape(-1, 4).float() for each in (found, kept))
            is_right = (box_iou(*(box_convert(each, "xywh", "xyxy") for each in corners)) >= _SAME_IOU).any(dim=1)
            is_shown = np.array([own.score for own in found]) >= _THRESHOLDS[:, None]
            corrections += is_shown @ np.where(is_right.numpy(), -1, 1)  # one less to draw, or one more to delete
        return float(_THRESHOLDS[corrections.argmin()])
