"""What the search gains, and whether the accuracy that it states holds. No test image is read.

Splits are redrawn from the first images of each class in a task's train/ and unlabelled/. The search gets all the time
that it wants, but only for its first steps, whose features are extracted once. It resumes from runs/search.
"""

from functools import cache, partial
from unittest import mock

import numpy as np
from common import TASKS, arguments, fitted_and_scored, over_seeds, pool, record, redrawn_split

from regraft.core.allocator import keep_freed_memory
from regraft.data.folds import rank_within_runs
from regraft.features.extraction import FeatureExtractor
from regraft.networks.encoders.encoder import Encoder
from regraft.tasks.whole_image import learner
from regraft.tasks.whole_image.search import loop
from regraft.tasks.whole_image.search.proposals import TIMED, encoders, names, pruning, self_training

FIRST_STEPS = [*TIMED[:4], pruning.propose, pruning.propose_cut, self_training.propose]  # up to DINOv2-B


def measure(task, images, has_unlabelled, seed):
    files, labels = pool(task)
    by_class = np.argsort(labels, kind="stable")
    first = by_class[np.argsort(rank_within_runs(labels[by_class]), kind="stable")[:images]]
    split = redrawn_split(task, labels[first], np.random.default_rng(seed))
    train, unlabelled, scored = (first[rows] for rows in split)
    more = {"unlabelled": files[unlabelled].tolist()} if has_unlabelled else {}
    scored, plain = scored if has_unlabelled else np.append(unlabelled, scored), []
    with mock.patch.object(loop, "TIMED", [*FIRST_STEPS, lambda _, best: plain.append(best.value)]):
        model = fitted_and_scored(files, labels, train, scored, time="1h", **more)
    return {
        "accuracy": model.validation.accuracy,
        "stated": model.held_out.scores.accuracy,
        "interval": model.held_out.scores.interval,
        "not nested": plain[0],
        "networks": [encoder.spec.origin for encoder in model.encoders],
        "megabytes": sum(tensor.nbytes for tensor in model.contents()[1].values()) / 1e6,
    }


def once(function, key):
    """The function's result is kept from the first fit for all later ones."""
    known = {}

    def remembering(*values):
        if key(*values) not in known:
            known[key(*values)] = function(*values)
        return known[key(*values)]

    return remembering


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--images", type=int, default=200, help="of each task")
    parser.add_argument("--splits", type=int, default=10, help="half as many again have unlabelled images")
    options = parser.parse_args()
    keep_freed_memory()
    pace = once(FeatureExtractor.seconds_per_image, lambda _, branch, store: branch.encoder)
    with (
        mock.patch.object(learner, "open_encoder", once(learner.open_encoder, lambda *_: None)),
        mock.patch.object(encoders, "open_encoder", cache(encoders.open_encoder)),
        mock.patch.object(names, "caption_embeddings", once(names.caption_embeddings, tuple)),
        mock.patch.object(Encoder, "round_to_float16", cache(Encoder.round_to_float16)),
        mock.patch.object(Encoder, "fingerprint", cache(Encoder.fingerprint)),
        mock.patch.object(FeatureExtractor, "seconds_per_image", pace),
    ):
        figures = {
            arm: {
                name: over_seeds(
                    partial(measure, options.data / "tasks" / name, options.images, arm == "unlabelled"),
                    range(splits),
                    f"runs/search/{name} {arm}",
                )
                for name in TASKS
            }
            for arm, splits in (("labels alone", options.splits), ("unlabelled", options.splits // 2))
        }
    record("search", figures)
