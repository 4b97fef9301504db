"""The hybrid paper's "Adam with weight decay 0.05": coupled or decoupled? Scored on held-out training images.

The BYOL run is kept in runs/, and resumes.
"""

from common import arguments, parquet_rows, record

import regraft

ENCODER = {"encoder": "resnet10-narrow", "scratch": True, "size": 64, "stem_stride": 4}
BYOL = {
    "objective": "byol",
    "epochs": 20,
    "projector_hidden": 1024,
    "projector_out": 128,
    "augment": "aug_1",
    "activation": "leaky-relu",
    "lr": 2e-3,
    "predictor_lr_factor": 1,
}

if __name__ == "__main__":
    data = arguments(__doc__).parse_args().data
    train = parquet_rows(data / "imagenette96" / "train.parquet", 200)
    settings = {
        "recipe": "hybrid-cct",
        "encoder": regraft.pretrain(data / "imagenette96", out="runs/imagenette", resume=True, **ENCODER, **BYOL),
        "size": 64,
        "epochs": 40,
        "cached_views": 4,
        "holdout": 0.5,
    }
    figures = {
        name: [regraft.fit(*train, optimiser=name, seed=seed, **settings).validation.accuracy for seed in range(3)]
        for name in ("adam", "adamw")
    }
    record("weight-decay", figures)
