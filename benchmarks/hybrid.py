"""CCT-2/3x1 on a BYOL encoder's layer3, on a random encoder's, and on pixels. Imagenette, 100 labels a class.

The BYOL run is kept in runs/, and resumes.
"""

from common import arguments, parquet_rows, record

import regraft

ENCODER = {"encoder": "resnet10-narrow", "scratch": True, "size": 64, "stem_stride": 4}
BYOL = {
    "epochs": 20,
    "projector_hidden": 1024,
    "projector_out": 128,
    "augment": "aug_1",
    "activation": "leaky-relu",
    "lr": 2e-3,
    "predictor_lr_factor": 1,
}
HEAD = {"head": "cct-2/3x1", "epochs": 20, "holdout": 0, "augment": "shift-flip"}
SPLITS = ("train", 100), ("test", 1000)


def pretrained(data):
    return regraft.pretrain(
        data / "imagenette96", out="runs/imagenette", resume=True, objective="byol", **ENCODER, **BYOL
    )


if __name__ == "__main__":
    data = arguments(__doc__).parse_args().data
    arms = {
        "BYOL layer3": {"encoder": pretrained(data), "cut": "layer3"},
        "random layer3": {**ENCODER, "cut": "layer3"},
        "pixels at 32 px": {"cut": "pixels", "size": 32},
    }
    train, test = (parquet_rows(data / "imagenette96" / f"{split}.parquet", each) for split, each in SPLITS)
    figures = {
        name: [
            round(regraft.evaluate(regraft.fit(*train, seed=seed, **HEAD, **arm), *test).accuracy, 4)
            for seed in range(3)
        ]
        for name, arm in arms.items()
    }
    record("hybrid", figures)
