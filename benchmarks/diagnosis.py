"""`fit` with no flags on six small tasks, beside a plain probe; and how good `diagnose`'s recommendation is.

The plain probe is logistic regression on DINOv2-S's class token. Every timed command starts with an empty cache.
"""

import json

import numpy as np
from common import TASKS, arguments, command, empty_cache, record
from sklearn.linear_model import LogisticRegression

import regraft
from regraft.base.settings import EncoderSettings
from regraft.data.sources import open_splits
from regraft.data.store import build_store
from regraft.fitted.encoders import open_encoder
from regraft.protocols.features import Extractor
from regraft.runtime.inference import Inference

ENCODERS = ("resnet18.a1_in1k", "facebook/dinov2-small")


def plain_probe(task):
    extract = Extractor(open_encoder(EncoderSettings()), Inference.on("cpu"), ["pooled"])
    train, test = (build_store(open_splits(task)[split], 224) for split in ("train", "test"))
    probe = LogisticRegression(max_iter=1000).fit(extract(train)[0], train.images.labels)
    return probe.score(extract(test)[0], test.images.labels)


def measure(task):
    with empty_cache() as folder:
        fitted, fit_seconds = command("fit", task / "train", "--out", folder / "model", "--json")
        accuracy = json.loads(command("evaluate", folder / "model", task / "test", "--json")[0])["accuracy"]
    with empty_cache() as folder:
        diagnosed, diagnose_seconds = command(
            "diagnose", *ENCODERS, "--on", task / "train", "--out", folder / "d", "--json"
        )
        advised = json.loads(diagnosed)["ranking"][0]
        on_test = {(each.encoder, each.stage): each.test_accuracy for each in regraft.diagnose(ENCODERS, task).ranking}
        return {
            "fit": accuracy,
            "stated": json.loads(fitted)["validation"]["accuracy"],
            "probe": plain_probe(task),
            "fit_seconds": fit_seconds,
            "recommended": on_test[advised["encoder"], advised["stage"]],
            "best": max(on_test.values()),
            "diagnose_seconds": diagnose_seconds,
        }


if __name__ == "__main__":
    data = arguments(__doc__).parse_args().data
    rows = {task: measure(data / "tasks" / task) for task in TASKS}
    rows["mean"] = {key: np.mean([row[key] for row in rows.values()]) for key in rows[TASKS[0]]}
    record("tasks", {task: {key: round(float(value), 4) for key, value in row.items()} for task, row in rows.items()})
