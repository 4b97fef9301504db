"""How good `diagnose`'s recommendation is, on six small tasks. Each timed command starts with an empty cache."""

import json

import numpy as np
from common import TASKS, arguments, command, empty_cache, record

import regraft

ENCODERS = ("resnet18.a1_in1k", "facebook/dinov2-small")


def measure(task):
    with empty_cache() as folder:
        diagnosed, diagnose_seconds = command(
            "diagnose", *ENCODERS, "--on", task / "train", "--out", folder / "d", "--json"
        )
        advised = json.loads(diagnosed)["ranking"][0]
        on_test = {(each.encoder, each.stage): each.test_accuracy for each in regraft.diagnose(ENCODERS, task).ranking}
        return {
            "recommended": on_test[advised["encoder"], advised["stage"]],
            "best": max(on_test.values()),
            "diagnose_seconds": diagnose_seconds,
        }


if __name__ == "__main__":
    data = arguments(__doc__).parse_args().data
    rows = {task: measure(data / "tasks" / task) for task in TASKS}
    rows["mean"] = {key: np.mean([row[key] for row in rows.values()]) for key in rows[TASKS[0]]}
    record(
        "diagnosis", {task: {key: round(float(value), 4) for key, value in row.items()} for task, row in rows.items()}
    )
