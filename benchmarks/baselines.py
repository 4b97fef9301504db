"""What `fit` is measured against: the plain probe, and fastai."""

from functools import partial

import numpy as np
from sklearn.linear_model import LogisticRegression

from regraft.base.settings import EncoderSettings
from regraft.data.sources import open_splits
from regraft.data.store import build_store
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor
from regraft.models.encoders import open_encoder
from regraft.runtime.inference import Inference


def plain_probe(train, test):
    """Logistic regression on DINOv2-S's class token. Each side is the arguments that name some labelled data."""
    encoder = open_encoder(EncoderSettings())
    extract = partial(FeatureExtractor(Inference.on("cpu")), [Branch(encoder, encoder.stages)])  # `fit` shares these
    train, test = (build_store(open_splits(*side)["train"].labelled(), 224) for side in (train, test))
    probe = LogisticRegression(max_iter=1000).fit(extract(train)[-1], train.images.labels)
    return probe.score(extract(test)[-1], test.images.labels_among(train.images.classes))


def fastai_fine_tune(task):
    """ResNet-18 and `fine_tune(10)` at batch 16, with its standard augmentation, on every label."""
    from fastai.vision.all import ImageDataLoaders, Resize, aug_transforms, set_seed, vision_learner

    set_seed(0)
    train, test = (sorted(task.glob(f"{split}/*/*")) for split in ("train", "test"))
    options = {"valid_pct": 0, "bs": 16, "item_tfms": Resize(224), "batch_tfms": aug_transforms(), "num_workers": 0}
    loaders = ImageDataLoaders.from_lists(task, train, [path.parent.name for path in train], **options)
    learner = vision_learner(loaders, "resnet18.a1_in1k")
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(10)
        guesses = learner.get_preds(dl=loaders.test_dl(test))[0].argmax(dim=1)
    return np.mean([loaders.vocab[int(guess)] == path.parent.name for guess, path in zip(guesses, test, strict=True)])
