"""What earlier releases stored, brought up to date as it is loaded. Nothing else knows what a format's number means."""

from typing import Any

MODEL_FORMAT = 4
RUN_FORMAT = 2
_UNRECORDED_AT_FIRST = ("task", "groups", "unlabelled", "class_weight")  # inputs, by release 0.1.0


def migrated_run(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json in the newest format. An input whose fingerprint is None may be anything."""
    record = dict(record)
    if record["format"] == 1 and not record.pop("records_every_input", False):
        record["inputs"] = dict.fromkeys(_UNRECORDED_AT_FIRST) | record["inputs"]
    if record["format"] == 1 and "pyramid_width" in record["settings"]:  # a detector's data was hashed in another way
        record["inputs"] = dict.fromkeys(("data", "objects", "encoder", "task"))
    return record | {"format": RUN_FORMAT}


def migrated_model(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config of a model or an encoder in the newest format. The weights have always had their names."""
    config = dict(config)
    if config["format"] < 4 and (branches := config.get("branches") or [config.get("branch")])[0]:
        config["encoder"] = branches[0]["encoder"]
    if config["format"] < 4 and "branches" in config:
        config["head"] = {"compared": None, "novelty": "nearest"} | config["head"]
    if config["format"] < 4 and "preprocessing" in config:
        depth = {"version": 1, "seen": {}} | config["preprocessing"]["depth"]
        config["preprocessing"] = config["preprocessing"] | {"depth": depth}
    if config["format"] < 4 and "tiling" in config:
        config["tiling"] = config["tiling"] | {"keeps_area": 1}
    return config | {"format": MODEL_FORMAT}
