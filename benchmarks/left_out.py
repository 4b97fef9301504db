"""Two methods that the search leaves out, beside the joined head: continued BYOL, and a hybrid. DINOv2-S at 112 px.

No test image is read. The tasks are scored on their unlabelled images, which BYOL has seen, and Imagenette on further
training images.
"""

from common import arguments, empty_cache, parquet_rows, record, revealed

import regraft

SHARED = {"encoder": "facebook/dinov2-small", "size": 112}
BYOL = {"objective": "byol", "epochs": 4, "batch_size": 32, "lr": 2e-5, "lr_batch_size": 0, "predictor_lr_factor": 50}
BYOL |= {"projector_hidden": 1024, "augment": "byol,no-flip"}
HYBRID = {"head": "cct-2/3x1", "holdout": 0, "cached_views": 4, "epochs": 30}


def compared(train, held_out, unlabelled=None):
    with empty_cache() as folder:
        arms = {"joined": SHARED, "hybrid": SHARED | HYBRID}
        if unlabelled:
            arms["byol"] = {"encoder": regraft.pretrain(unlabelled, out=folder / "byol", **SHARED, **BYOL)}
        return {
            name: round(regraft.evaluate(regraft.fit(*train, **arm), *held_out).accuracy, 4)
            for name, arm in arms.items()
        }


if __name__ == "__main__":
    data = arguments(__doc__).parse_args().data
    tasks = [data / "tasks" / name for name in ("aerial", "characters", "sketches")]
    figures = {task.name: compared([task / "train"], revealed(task), task / "unlabelled") for task in tasks}
    pairs = sorted(zip(*parquet_rows(data / "imagenette96" / "train.parquet", 150), strict=True), key=lambda p: p[1])
    train, held_out = ([pair for row, pair in enumerate(pairs) if (row % 150 < 100) == part] for part in (True, False))
    figures["imagenette, 100 a class"] = compared([train], [held_out])
    record("left-out", figures)
