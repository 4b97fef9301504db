"""What `fit` is measured against: plain probes, and fastai."""

import math
import tempfile
import time

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from regraft.core.settings import EncoderSettings
from regraft.data.sources import open_images, open_splits
from regraft.data.store import build_store
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.runtime.inference import Inference

SMALL, BASE = "facebook/dinov2-small", "facebook/dinov2-base"


def class_tokens(images, name=SMALL):
    encoder = open_encoder(EncoderSettings(encoder=name, size=224))
    branch = Branch(encoder, encoder.stages)  # every stage, so that `fit` shares the cached features
    return FeatureExtractor(Inference.on("cpu"))([branch], build_store(open_images(images), 224))[-1]


def plain_probe(train, test, encoder=SMALL):
    """Logistic regression on DINOv2's class token. Each side is the arguments that name some labelled data."""
    train, test = (open_splits(*side)["train"].labelled() for side in (train, test))
    probe = LogisticRegression(max_iter=1000).fit(class_tokens(train, encoder), train.labels)
    return probe.score(class_tokens(test, encoder), test.labels_among(train.classes))


def fastai_fine_tune(task, core_seconds):
    """ResNet-18 at batch 16 with fastai's standard augmentation, on every label, at the rate that `lr_find` suggests.

    The time is processor time on one thread, which goes further than half as much on two. The finder is not counted,
    and its pace sets the number of epochs of `fine_tune`.
    """
    from fastai.vision.all import ImageDataLoaders, Resize, aug_transforms, set_seed, vision_learner

    set_seed(0)
    torch.set_num_threads(1)
    train, test = (sorted(task.glob(f"{split}/*/*")) for split in ("train", "test"))
    options = {"valid_pct": 0, "bs": 16, "item_tfms": Resize(224), "batch_tfms": aug_transforms(), "num_workers": 0}
    loaders = ImageDataLoaders.from_lists(task, train, [path.parent.name for path in train], **options)
    with tempfile.TemporaryDirectory() as folder:
        learner = vision_learner(loaders, "resnet18.a1_in1k", path=folder)
        with learner.no_bar(), learner.no_logging():
            started = time.process_time()
            rate = learner.lr_find(start_lr=1e-5, end_lr=1, num_it=24, show_plot=False).valley
            epoch_seconds = (time.process_time() - started) / len(learner.recorder.lrs) * len(loaders.train)
            epochs, started = (
                max(1, math.ceil(core_seconds / epoch_seconds) - 1),
                time.process_time(),
            )  # one more is frozen
            learner.fine_tune(epochs, rate)
            core_seconds = time.process_time() - started
            guesses = learner.get_preds(dl=loaders.test_dl(test))[0].argmax(dim=1)
    is_right = [loaders.vocab[int(guess)] == path.parent.name for guess, path in zip(guesses, test, strict=True)]
    return {"accuracy": np.mean(is_right), "core_seconds": core_seconds, "epochs": epochs, "rate": rate}
