"""CCT-2/3x1 on a BYOL encoder's layer3, on a random encoder's, and on pixels. Imagenette, 100 labels a class.

The BYOL run is kept in runs/, and resumes.
"""

import regraft

ENCODER = {"encoder": "resnet10-narrow", "scratch": True, "size": 64, "stem_stride": 4}
BYOL = {"epochs": 20, "projector_hidden": 1024, "projector_out": 128, "augment": "aug_1", "activation": "leaky-relu"}


def pretrained(data):
    return regraft.pretrain(
        data / "imagenette96", out="runs/imagenette", resume=True, objective="byol", **ENCODER, **BYOL
    )
