"""YOLO: a text file for each image, and the classes' names in `data.yaml` or in a list.

A line is a class number, then a box's centre, width and height, or a polygon's points, as shares of the image's sides.
"""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from regraft.core import limits
from regraft.core.errors import RegraftError, quoted
from regraft.core.files import read_text
from regraft.core.progress import warn
from regraft.data.folders import names_in
from regraft.data.objects.stated import CENTRE_AND_SIZE, Shape, StatedImage, check_first_number, contains

YAML_SUFFIXES = (".yaml", ".yml")
NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
# A word and four numbers, however they are parted, or a digit in UTF-16: such files then get their own errors.
SIGN = rb"(?m)^[ \t]*[^\s,;]+([ \t,;]+[-+]?[\d.]+([eE][-+]?\d+)?){4}|\A\xff\xfe\d\0"
CLASS_NUMBER = rb"\A\W*\d{1,4}\b"
_FURTHEST_SHARE = 2  # a box may overhang its image, but a number beyond this counts pixels


class YoloReader:
    """Reads the label files of one data set, and checks their class numbers together."""

    def __init__(self, names_file: Path | None) -> None:
        self.names_file = names_file
        self.names: dict[int, str] = {}
        self.used: dict[int, str] = {}  # the first line with each class number
        self.keypoint_numbers = 0  # on each line, after the box
        if names_file and names_file.suffix.lower() in YAML_SUFFIXES:
            self._read_yaml(names_file)
        elif names_file:
            lines = read_text(names_file, limits.CONFIG_BYTES, "text").strip().splitlines()
            self.names = {number: line.strip() for number, line in enumerate(lines) if line.strip()}

    def read(self, file: Path) -> StatedImage:
        lines = enumerate(read_text(file, limits.COCO_BYTES, "text").rstrip("\0\x1a").splitlines(), 1)
        contents = ((f"line {number} of {file}", line.partition("#")[0].strip()) for number, line in lines)
        return StatedImage("", [self._shape(line, place) for place, line in contents if line])

    def category_ids(self, origin: object) -> dict[str, int]:
        """Return the number of each class once all files are read, or stop if one that is used has no name."""
        if not self.names_file:
            if self.used:
                warn(f"The classes in {origin} are called by their numbers. To name them, add classes.txt: one a line.")
            return {str(number): number for number in sorted(self.used)}
        check_first_number(self.used, self.names, self.names_file)
        for number, place in self.used.items():
            if number not in self.names:
                raise RegraftError(f"The class {number} on {place} has no name in {self.names_file}. Add its name.")
        return {name: number for number, name in self.names.items()}

    def _read_yaml(self, path: Path) -> None:
        settings = read_settings(path)
        names = settings.get("names")
        names = {str(number): name for number, name in enumerate(names)} if isinstance(names, list) else names
        if not isinstance(names, dict) or not all(_is_count(key) and isinstance(names[key], str) for key in names):
            raise RegraftError(f"{path} does not name the classes. Add a line such as: names: [cat, dog]")
        self.names = {int(number): name for number, name in names.items()}
        if _is_count(settings.get("nc")) and int(settings["nc"]) != len(names):
            raise RegraftError(f"{path} says nc: {settings['nc']}, and has {len(names)} names. Correct one of them.")
        if all(map(_is_count, settings.get("kpt_shape") or [None])):
            self.keypoint_numbers = math.prod(map(int, settings["kpt_shape"]))

    def _shape(self, line: str, place: str) -> Shape:
        def stop(fault: str) -> RegraftError:
            return RegraftError(f"On {place}, {quoted(line)} {fault}.")

        if "," in line:
            raise stop("has commas. Part YOLO's numbers with spaces, and write decimal points, as in 0 0.5 0.5 0.2 0.1")
        try:
            category, *numbers = map(float, line.split())
        except ValueError:
            category, numbers = -1.0, []
        if category < 0 or not category.is_integer() or len(numbers) < 4 or not all(map(math.isfinite, numbers)):
            raise stop("is not a class number followed by a box or a polygon, as in 0 0.5 0.5 0.2 0.1. Correct it")
        # A keypoint is an x, a y and a visibility of 0, 1 or 2, and no share is 2.
        has_visibilities = len(numbers) % 3 == 1 and 2 in numbers[6::3] and set(numbers[6::3]) <= {0, 1, 2}
        if self.keypoint_numbers or has_visibilities:
            if self.keypoint_numbers and len(numbers) - self.keypoint_numbers not in (4, 5):
                raise stop(f"does not have the keypoints that kpt_shape states in {self.names_file}. Correct it")
            numbers = numbers[:4]
        if len(numbers) % 2 and not 0.5 < numbers.pop() <= 1:
            raise stop(
                "ends in a number that is neither a coordinate nor a confidence over 0.5. Delete it, or the line"
            )
        if max(map(abs, numbers)) > _FURTHEST_SHARE:
            raise stop(
                "is in pixels, and YOLO's numbers run from 0 to 1. "
                "Divide each x and width by the image's width, and each y and height by its height"
            )
        self.used.setdefault(int(category), place)
        label = self.names.get(int(category), str(int(category)))
        # A rotated box comes as its four corners, and so is a polygon too.
        return Shape(place, label, numbers, CENTRE_AND_SIZE, [numbers] if len(numbers) > 4 else [], in_shares=True)


def read_settings(path: Path) -> dict[str, Any]:
    """Return what a `data.yaml` holds. Its `download` script, if it has one, is never run."""
    try:  # this loader makes only lists, mappings and text, so that classes such as `no` and `007` stay as written
        settings = yaml.load(read_text(path, limits.CONFIG_BYTES, "YAML"), yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise RegraftError(f"{path} is not valid YAML ({' '.join(str(error).split())}). Correct it.") from None
    return {key.lower(): value for key, value in settings.items()} if isinstance(settings, dict) else {}


def settings_file_in(folder: Path) -> Path | None:
    """Return the YAML file that names the classes, whatever it is called."""
    files = sorted(folder / name for name in names_in(folder) if name.lower().endswith(YAML_SUFFIXES))
    pattern = rb"(?im)(^|[{,\r])\W*names\W*:"
    naming = [path for path in files if path.is_file() and contains(path, pattern, limits.RECIPE_BYTES.most)]
    return next((path for path in naming if path.stem.casefold() in ("data", "dataset")), next(iter(naming), None))


def names_file_in(folders: Iterable[Path]) -> Path | None:
    """Return the first file of class names that one of the folders holds."""
    for folder in folders:
        present = {name.lower(): folder / name for name in names_in(folder) if name.lower() in NAME_LISTS}
        lists = (present[name] for name in NAME_LISTS if name in present)
        if found := settings_file_in(folder) or next(lists, None):
            return found
    return None


def _is_count(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[0-9]{1,9}", value))
