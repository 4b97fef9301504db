"""A number for each class that is added to a trained head's logits, so that it finds as much of it as there is."""

import numpy as np

from regraft.tasks.segmentation.scores import iou

_OFFSETS = (0.0, -0.5, 0.5, -1.0, 1.0, 2.0)
_LEAST_GAIN = 0.005  # in the sum of the classes' IoU, for each unit of an offset


def best_offsets(logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the offsets that give the best IoU on held-out pixels, as (pixels, classes), trying one class at a time.

    A head that has seen few examples of a class finds too little of it in new images.
    """
    classes, rows = logits.shape[1], np.arange(len(truth))
    logits, offsets, true = logits.copy(), np.zeros(classes, np.float32), np.bincount(truth, minlength=classes)

    def merit(predicted: np.ndarray) -> float:
        both, found = (np.bincount(each, minlength=classes) for each in (truth[predicted == truth], predicted))
        return float(iou(np.stack([both, true, found])).sum())

    for place in np.flatnonzero(true):
        own, logits[:, place] = logits[:, place].copy(), -np.inf
        rival = logits.argmax(axis=1)
        lead = own - logits[rows, rival]
        merits = [merit(np.where(lead + each > 0, place, rival)) - _LEAST_GAIN * abs(each) for each in _OFFSETS]
        offsets[place] = _OFFSETS[np.argmax(merits)]
        logits[:, place] = own + offsets[place]
    return offsets
