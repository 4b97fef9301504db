"""Does a few minutes' pretraining with each objective beat a random encoder? CIFAR-100, a narrow ResNet-10.

The runs are kept in runs/, and resume.
"""

import numpy as np
from common import TASKS, arguments, record

import regraft

ENCODER = {"encoder": "resnet10-narrow", "scratch": True, "size": 32, "stem_stride": 4}
SHARED = {**ENCODER, "projector_hidden": 512, "projector_out": 128}
GENTLE = {"augment": "crop-colour-blur,no-blur,no-grey"}  # blur leaves little of an image of 32 px
RUNS = {
    "softmax": {"epochs": 4, "lr": 0.8, "augment": "shift-flip"},
    "cosine": {"epochs": 4, "lr": 0.8, "augment": "shift-flip"},
    "supcon": {"epochs": 4, "queue_size": 2048, "target_momentum": 0.9, "augment": "shift-flip"},
    "moco": {"epochs": 8, "queue_size": 2048, **GENTLE},
    "byol": {"epochs": 6, **GENTLE},
}


def pretrained(data, objective):
    settings = SHARED | RUNS[objective]
    return regraft.pretrain(data / "cifar100", out=f"runs/{objective}", resume=True, objective=objective, **settings)


def scores(data, **encoder):
    """The probe on the pooled features, and `fit`'s default head on each small task."""
    probe = regraft.fit(data / "cifar100", head="linear", cut="pooled", **encoder).test
    tasks = {
        task: round(
            regraft.fit(data / "tasks" / task / "train", test=data / "tasks" / task / "test", **encoder).test.accuracy,
            4,
        )
        for task in TASKS
    }
    return {"cifar100": probe.accuracy, "interval": np.round(probe.interval, 4).tolist(), "tasks": tasks}


if __name__ == "__main__":
    data = arguments(__doc__).parse_args().data
    figures = {f"random, seed {seed}": scores(data, seed=seed, **ENCODER) for seed in range(3)}
    figures |= {objective: scores(data, encoder=pretrained(data, objective)) for objective in RUNS}
    record("objectives", figures)
