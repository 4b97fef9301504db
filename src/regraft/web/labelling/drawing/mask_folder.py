"""Strokes in a folder of masks. Each is a PNG of class numbers, and transparent wherever nothing has been painted."""

import base64
import hashlib
import io
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from regraft.core import limits
from regraft.core.errors import RegraftError, quoted
from regraft.data.folders import walk
from regraft.data.images.files import UnreadableError, raised_pixel_limit
from regraft.data.images.reader import is_image
from regraft.data.masks.codes import TRANSPARENT, open_mask
from regraft.data.masks.legends import Legend, legend_in, legend_of
from regraft.data.masks.mask_set import NO_LABEL
from regraft.data.masks.meanings import meanings_of
from regraft.data.masks.sources import folders_around, matched_masks
from regraft.tasks.drawing import colour_of
from regraft.web.labelling.drawing.drawings import Drawings
from regraft.web.labelling.drawing.guarded_file import GuardedFile
from regraft.web.labelling.images import ImageFolder

LEGEND = "classes.txt"
_CHECKED_MASKS = 12  # that are opened at the start, to learn how the folder's masks are written
_DATA_URL = "data:image/png;base64,"


class MaskFolder(Drawings[bytes | None]):
    """A drawing is the content of a mask's file. An image without a painted pixel has no file."""

    task = "segmentation"

    def __init__(self, folder: ImageFolder, path: Path) -> None:
        if folder.path.resolve().is_relative_to(path):
            raise RegraftError(f"{path} holds the photos. Choose another --out for the masks.")
        super().__init__(folder, path)
        masks = list(filter(is_image, walk(path))) if path.exists() else []
        legend = legend_in(folders_around(path / LEGEND, path, folder.path) if masks else [path])
        if masks and not legend:
            raise RegraftError(
                f"{path} holds images, and no {LEGEND}. If they are masks, add one with a name a line, starting with "
                "that of 0. If not, choose another --out."
            )
        pairs = matched_masks(self.files, masks).items()
        self._paths = {self.positions[os.path.abspath(photo)]: Path(mask) for photo, mask in pairs}
        self._masks: dict[int, GuardedFile] = {}
        is_own = legend is not None and Path(legend.origin).parent == path
        self._inherited = legend.by_number if legend and not is_own else {}
        self._legend = GuardedFile(Path(legend.origin) if legend and is_own else path / LEGEND, self._names_in)
        self._guarded.append(self._legend)
        self._decoded = lru_cache(maxsize=4)(self._decode)
        self.done = dict.fromkeys(sorted(self._paths))
        self._reload()
        self._palette = self._palette_of_masks(legend)

    @property
    def numbered(self) -> dict[int, str]:
        """The name of each number that a mask may hold."""
        unsaved = [name for name in self._unsaved_classes if name not in self._saved.values()]
        return self._saved | dict(enumerate(unsaved, max(self._saved, default=-1) + 1))

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(self.numbered.values()))

    def number_of(self, name: str) -> int:
        return {own: number for number, own in reversed(self.numbered.items())}[name]

    def labels(self, image: int) -> np.ndarray:
        """Return each pixel's number or NO_LABEL, upright. An existing mask may have another scale than its photo."""
        return self._decoded(image, self._drawing(image))

    def revision(self, image: int) -> str:
        return hashlib.sha256(self._drawing(image) or b"").hexdigest()

    def view(self, image: int) -> dict[str, Any]:
        labels = self.labels(image)
        shown = Image.fromarray(labels).resize(self.shown_size(image), Image.Resampling.NEAREST)
        is_finished, is_empty = bool(labels.max() < NO_LABEL), image not in self.done
        return {"layer": self.layer(np.asarray(shown)), "isFinished": is_finished, "isEmpty": is_empty}

    def layer(self, labels: np.ndarray) -> str:
        """Return the address of a picture that holds these numbers, in the colours of their classes."""
        names, classes = self.numbered, self.classes
        palette = [part for number in range(NO_LABEL + 1) for part in colour_of(names.get(number, ""), classes)]
        return _DATA_URL + base64.b64encode(_png(labels, palette)).decode()

    def _drawing(self, image: int) -> bytes | None:
        return self._file(image).content

    def _file(self, image: int) -> GuardedFile:
        if image not in self._masks:
            name = Path(os.path.relpath(self.files[image], self.folder.path)).with_suffix(".png")
            path = self._paths.get(image, self.path / name)
            try:
                is_clear = self.files[image] in matched_masks(self.files, [str(path)])
            except RegraftError:
                is_clear = False
            if not is_clear:
                raise UnreadableError("its mask could be taken for that of another photo, so give it another name")
            if path.suffix.lower() != ".png":
                raise UnreadableError(f"its mask {path.name} is no PNG file, so save it as one")
            self._masks[image] = GuardedFile(path)
            self._guarded.append(self._masks[image])
            self._reload()
        return self._masks[image]

    def _decode(self, image: int, content: bytes | None) -> np.ndarray:
        if content is None:
            return np.full(self.size(image)[::-1], NO_LABEL, np.uint8)
        name = self._file(image).path.name
        try:
            with raised_pixel_limit():
                stored = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        except Exception:  # decoders raise errors of every kind on damaged files
            raise UnreadableError(f"its mask {name} is damaged") from None
        mask = open_mask(stored, self.files[image], name)
        if not mask.pixels.keys() <= {*self._saved, NO_LABEL, TRANSPARENT}:
            raise UnreadableError(f"its mask {name} holds values that {self._legend.path.name} does not name")
        return mask.read().astype(np.uint8)  # which turns TRANSPARENT into NO_LABEL

    def _edited(self, image: int, order: dict[str, Any]) -> bytes | None:
        """The order is a stroke, the filled mask that the tab has shown, or neither, which clears the image."""
        labels = self.labels(image)
        if "points" in order:
            if len(self.classes) < 2:  # `fit` would take a lone name for that of the number 1
                raise RegraftError("Add a second class first, such as background: that is painted too.")
            number = NO_LABEL if order["label"] is None else self.number_of(order["label"])
            zoom = np.divide(labels.shape[::-1], self.size(image))
            labels = _painted(labels, np.array(order["points"], float) * zoom, order["radius"] * zoom.mean(), number)
        elif "layer" in order:
            labels = np.where(labels == NO_LABEL, self._fill(order, (labels.shape[1], labels.shape[0])), labels)
        else:
            return None
        return _png(labels, self._palette) if labels.min() < NO_LABEL else None

    def _fill(self, order: dict[str, Any], size: tuple[int, int]) -> np.ndarray:
        with suppress(OSError):
            fill = Image.open(io.BytesIO(base64.b64decode(order["layer"].removeprefix(_DATA_URL))), formats=["PNG"])
            names = {number: order["names"][str(number)] for number in np.flatnonzero(fill.histogram()).tolist()}
            if fill.mode == "P" and names.items() <= self.numbered.items():
                return np.asarray(fill.resize(size, Image.Resampling.NEAREST))
        raise RegraftError("The classes have changed since that image was filled in. Look again.")

    def _save(self, image: int, drawing: bytes | None) -> None:
        if self.numbered != self._saved or self._legend.content is None:
            self._legend.write(self._legend_for(self.numbered))
        self._masks[image].write(drawing)
        self._reload()

    def _reload(self) -> None:
        self._saved = self._names_in(self._legend.content)
        for image, file in self._masks.items():
            if file.content is None:
                self.done.pop(image, None)
            else:
                self.done.setdefault(image)

    def _check_class(self, name: str) -> None:
        number = max(self.numbered, default=-1) + 1
        limits.PIXEL_CLASSES.check(number + 1, self.path.name)
        self._legend_for(self.numbered | {number: name})

    def _names_in(self, content: bytes | None) -> dict[int, str]:
        path = self._legend.path
        legend = legend_of((content or b"").decode("utf-8-sig", "replace"), path)
        names = legend.by_number if legend else self._inherited
        if self.done and not names:
            raise RegraftError(f"The masks need {path.name} to name their numbers. Put it back.")
        return {number: name for number, name in names.items() if number < NO_LABEL}

    def _legend_for(self, names: dict[int, str]) -> bytes:
        """Return the legend with lines added, in the first form that `fit` reads as these names."""
        old = self._legend.content or b""
        kept = self._saved if old.strip() else {}
        start = old if old.endswith(b"\n") or not old else old + b"\n"
        added = {number: name for number, name in names.items() if number not in kept}
        for form in ("{1}\n", "{0} {1}\n"):
            content = start + "".join(form.format(*each) for each in added.items()).encode()
            with suppress(RegraftError):
                if self._names_in(content) == names:
                    return content
        name = quoted(list(added.values())[-1])
        raise RegraftError(f"{name} cannot be added to {self._legend.path}. Add it there, or choose another name.")

    def _palette_of_masks(self, legend: Legend | None) -> list[int]:
        """Return the colours to write masks with: those of the masks so far, and none if those are grey."""
        numbers = list(map(str, range(NO_LABEL + 1)))
        palette = [part for number in numbers for part in colour_of(number, numbers)]
        masks = []
        for image in list(self._paths)[:: 1 + len(self._paths) // _CHECKED_MASKS]:
            with suppress(UnreadableError):
                masks.append(open_mask(self._paths[image], self.files[image], str(self._paths[image])))
        for code, name in meanings_of(masks, legend).names.items() if legend else ():
            if name and legend and name != legend.by_number.get(code):
                raise RegraftError(f"The masks in {self.path} are not plain class numbers. Choose another --out.")
        if not masks:
            return palette
        with Image.open(masks[0].name) as first:
            own = first.getpalette() or []
        return own and own + palette[len(own) :]


def _painted(labels: np.ndarray, points: np.ndarray, radius: float, number: int) -> np.ndarray:
    """Return the labels with a line through the points, whose ends and corners are round."""
    if not (np.abs(points).max() < 1e6 and 0 < radius < 1e6):
        raise ValueError(points)
    canvas = Image.fromarray(labels).copy()
    pen, reach = ImageDraw.Draw(canvas), max(0, radius - 0.5)
    pen.line(np.floor(points).ravel().tolist(), number, max(1, round(2 * radius)))
    for x, y in points.tolist():
        pen.point((x, y), number)  # an ellipse within one pixel paints nothing
        pen.ellipse((x - reach, y - reach, x + reach, y + reach), number)
    return np.asarray(canvas)


def _png(labels: np.ndarray, palette: list[int]) -> bytes:
    image = Image.fromarray(labels)
    if palette:
        image.putpalette(palette)
    image.save(encoded := io.BytesIO(), "PNG", transparency=NO_LABEL)
    return encoded.getvalue()
