"""The hybrid paper's "Adam with weight decay 0.05": coupled or decoupled? Scored on held-out training images."""

from common import arguments, parquet_rows, record
from hybrid import pretrained

import regraft

if __name__ == "__main__":
    data = arguments(__doc__).parse_args().data
    train = parquet_rows(data / "imagenette96" / "train.parquet", 200)
    settings = {
        "recipe": "hybrid-cct",
        "encoder": pretrained(data),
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
