"""What earlier releases stored, brought up to date as it is loaded. Nothing else knows what a format's number means."""

from typing import Any

RUN_FORMAT = 2
_UNRECORDED_AT_FIRST = ("task", "groups", "unlabelled", "class_weight")  # inputs, by release 0.1.0


def migrated_run(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json in the newest format. An input whose fingerprint is None may be anything."""
    record = dict(record)
    if record["format"] == 1 and not record.pop("records_every_input", False):
        record["inputs"] = dict.fromkeys(_UNRECORDED_AT_FIRST) | record["inputs"]
    return record | {"format": RUN_FORMAT}
