"""The JSON and XML that labelling tools export, each turned into a `Table`: Label Studio, CVAT and FiftyOne."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from regraft.core.errors import RegraftError, quoted, some
from regraft.data.split_names import split_named
from regraft.data.tables.columns import Table, UnclearColumnsError
from regraft.data.tables.labelling import RegionsOnlyError

_LABEL_STUDIO_ANSWERS = ("choices", "taxonomy", "number", "rating")


def json_table(path: Path, content: Any) -> Table:
    """Return the table in a JSON file: a tool's export, a list of records, or an object from file name to label."""
    try:
        if isinstance(content, list) and all(isinstance(record, dict) for record in content):
            is_label_studio = bool(content) and all(isinstance(task.get("data"), dict) for task in content)
            return _label_studio(path, content) if is_label_studio else Table.of_records(path, content)
        if isinstance(content.get("labels"), dict):
            return _fiftyone_labels(path, content)
        if isinstance(content.get("samples"), list):
            return _fiftyone_samples(path, content["samples"])
        if "items" in content and "categories" in content:
            return _datumaro(path, content)
        if all("." in name and not isinstance(label, dict) for name, label in content.items()):
            return Table.of_records(path, [{"file": name, "label": label} for name, label in content.items()])
    except (AttributeError, LookupError, TypeError):
        pass  # not the structure that its first keys promised
    raise UnclearColumnsError(path, list(content) if isinstance(content, dict) else [])


def cvat_table(path: Path, text: str) -> Table:
    """Return the tags of each image in a "CVAT for images" export."""
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise RegraftError(f"{path} is not valid XML ({error}). Export it again.") from None
    images = root.findall("image")
    if not images:
        found = f"holds {quoted(root.tag)} with {some(dict.fromkeys(child.tag for child in root)) or 'nothing'}"
        raise RegraftError(f"{path} {found}, and lists no images. From CVAT, export as 'CVAT for images'.")
    shapes = {child.tag for image in images for child in image} - {"tag"}
    records = [
        {
            "file": image.get("name"),
            "label": _one_or_list(tag.get("label") for tag in image.findall("tag")),
            "split": split_named(image.get("subset", "")),
        }
        for image in images
    ]
    return _export(path, "a CVAT export", records, shapes)


def _export(
    path: Path, kind: str, records: list[dict[str, Any]], shapes: set[str], classes: Sequence[str] = ()
) -> Table:
    """Return the records as a table. `shapes` are the kinds of annotation that mark regions, and are not read.

    A label is None where nobody has labelled the image, and an empty list where somebody has chosen nothing.
    """
    filled = {key for record in records for key, value in record.items() if value not in (None, [])}
    if shapes and not filled - {"file", "split"}:
        raise RegionsOnlyError(
            f"{path} marks regions ({some(sorted(shapes))}), and labels no whole image. "
            "To detect objects, export it as COCO."
        )
    if "split" not in filled:
        records = [{key: value for key, value in record.items() if key != "split"} for record in records]
    numeric = {key for record in records for key, value in record.items() if isinstance(value, int | float)}
    names: dict[str, Any] = dict.fromkeys(filled - {"file", "split"} - (set() if classes else numeric), classes)
    unused = tuple(f"the annotations of type {quoted(shape)}" for shape in sorted(shapes))
    return Table.of_records(path, records, kind=kind, unused=unused, class_names=names)


def _one_or_list(labels: Iterable[Any]) -> Any:
    """Return the label itself if there is one, and otherwise a list."""
    distinct = list(dict.fromkeys(labels))
    return distinct[0] if len(distinct) == 1 else distinct


def _label_studio(path: Path, tasks: list[dict[str, Any]]) -> Table:
    """Return a row for each annotation, with a column for each question. A model's predictions are not labels."""
    records, answered, shapes = [], [], set()
    unanswered: dict[str, list[str]] = {}
    for task in tasks:
        data = task["data"]
        image = data.get("image") or next(iter(data.values()), None)
        unlabelled = {"file": image, "split": split_named(str(data.get("split", "")))}
        done = [own for own in task.get("annotations") or () if not (own.get("was_cancelled") or own.get("skipped"))]
        records += [] if done else [unlabelled]
        for annotation in done:
            answered.append(record := dict(unlabelled))
            for result in annotation.get("result", ()):
                value, question = result.get("value", {}), str(result.get("from_name") or "label")
                kind = next((kind for kind in _LABEL_STUDIO_ANSWERS if kind in value), None)
                if kind is None or value.keys() & {"x", "points", "rle"}:  # it answers for a region
                    shapes.add(str(result.get("type")))
                elif isinstance(answer := value[kind], list):
                    record[question] = _one_or_list(own[-1] if kind == "taxonomy" else own for own in answer)
                    unanswered[question] = []
                else:
                    record[question] = answer
    return _export(path, "a Label Studio export", records + [unanswered | own for own in answered], shapes)


def _fiftyone_labels(path: Path, content: dict[str, Any]) -> Table:
    records, shapes = [], set()
    for name, value in content["labels"].items():
        labels = []
        for label in value if isinstance(value, list) else [value]:
            if isinstance(label, dict) and "bounding_box" in label:
                shapes.add("bounding_box")
            else:
                labels.append(label["label"] if isinstance(label, dict) else label)
        is_list = isinstance(value, list) and not shapes
        records.append({"file": name, "label": labels if is_list else _one_or_list(labels)})
    return _export(path, "a FiftyOne export", records, shapes, content.get("classes") or ())


def _fiftyone_samples(path: Path, samples: list[dict[str, Any]]) -> Table:
    """Return a column for each label field. FiftyOne keeps the split among a sample's tags."""
    records, shapes = [], set()
    for sample in samples:
        splits = [split_named(tag) for tag in sample.get("tags") or ()]
        record = {"file": sample["filepath"], "split": next(filter(None, splits), None)}
        for name, value in sample.items():
            kind = value.get("_cls") if isinstance(value, dict) else None
            if kind == "Classification":
                record[name] = value.get("label")
            elif kind == "Classifications":
                record[name] = [each["label"] for each in value["classifications"]]
            elif kind == "Regression":
                record[name] = value.get("value")
            elif kind in ("Detections", "Polylines", "Segmentation", "Keypoints"):
                shapes.add(kind)
        records.append(record)
    return _export(path, "a FiftyOne export", records, shapes)


def _datumaro(path: Path, content: dict[str, Any]) -> Table:
    """Return the labels in Datumaro's format, which CVAT also exports."""
    names = [label["name"] for label in content["categories"]["label"]["labels"]]
    records, shapes = [], set()
    for item in content["items"]:
        annotations = item.get("annotations", ())
        shapes |= {each["type"] for each in annotations} - {"label"}
        labels = [names[each["label_id"]] for each in annotations if each["type"] == "label"]
        records.append({"file": item.get("image", {}).get("path") or item["id"], "label": _one_or_list(labels)})
    return _export(path, "a Datumaro export", records, shapes)
