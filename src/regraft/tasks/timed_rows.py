"""The `time` that the rows of `predict` gain when there are clips among the images."""

from collections.abc import Iterator
from dataclasses import field, fields, make_dataclass
from functools import cache
from typing import Any

from regraft.data.frames import has_clips
from regraft.data.image_set import ImageSet
from regraft.data.images.clips import clip_and_time


def with_times(rows: Iterator[Any], images: ImageSet) -> Iterator[Any]:
    """Return the rows with each frame's name parted into its clip's `file` and its `time`. A photo's time is None."""
    return map(_with_time, rows) if has_clips(images) else rows


def _with_time(row: Any) -> Any:
    values = row if isinstance(row, dict) else _values(row)
    file, time = clip_and_time(values["file"])
    values = {"file": file, "time": time} | {name: value for name, value in values.items() if name != "file"}
    return values if isinstance(row, dict) else _timed_row(type(row), values)


def _values(row: Any) -> dict[str, Any]:
    return {each.name: getattr(row, each.name) for each in fields(row)}


def _timed_row(row_type: type, values: dict[str, Any]) -> Any:
    return _timed_type(row_type)(**values)


@cache
def _timed_type(row_type: type) -> type:
    """Return a subclass of a task's row, so that the rows of photos alone keep exactly their own fields."""

    def reduce(row: Any) -> tuple[Any, ...]:  # pickle could not find this class by its name
        return _timed_row, (row_type, _values(row))

    time = ("time", float | None, field(default=None))
    return make_dataclass(row_type.__name__, [time], bases=(row_type,), namespace={"__reduce__": reduce}, frozen=True)
