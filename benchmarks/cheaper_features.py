"""What the default head loses if DINOv2-S does less work: on smaller images, with merged tokens, cut, or in 8 bits.

It is scored by top-1 on redrawn splits, and reads no test image. It resumes from runs/cheaper-features.
"""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import TASKS, arguments, pool, record, redrawn_split, remembered
from racing import race
from torch import nn

from regraft.core.allocator import keep_freed_memory
from regraft.core.settings import EncoderSettings
from regraft.data.folds import Folds
from regraft.data.sources import open_images
from regraft.data.store import build_store
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor, tensors
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.pooling import CELLS
from regraft.networks.runtime import kernels
from regraft.networks.runtime.inference import Inference
from regraft.tasks.whole_image.classification import Classification
from regraft.tasks.whole_image.learners.probe import Probe
from regraft.tasks.whole_image.learners.ridge import _prior_weights, kernel_weights

SPLITS, RUNS = 20, Path("runs/cheaper-features")


class Int8Linear(nn.Module):
    """Each token and each output has its own scale, so that no answer depends on the batch."""

    def __init__(self, linear):
        super().__init__()
        self.scale, self.bias = linear.weight.data.abs().amax(dim=1).clamp(min=1e-12) / 127, linear.bias.data
        self.weight = (linear.weight.data / self.scale[:, None]).round().to(torch.int8).T

    def forward(self, tokens):
        rows = tokens.flatten(0, 1).float()
        scale = rows.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 127
        products = torch._int_mm((rows / scale).round_().to(torch.int8), self.weight)
        return torch.addcmul(self.bias, products * scale, self.scale).unflatten(0, tokens.shape[:2])


def in_8_bits(net):
    for block in net.blocks:
        for part, name in ((block.attn, "qkv"), (block.attn, "proj"), (block.mlp, "fc1"), (block.mlp, "fc2")):
            setattr(part, name, Int8Linear(getattr(part, name)))


class Merged(nn.Module):
    """Runs a block on the means of similar tokens, and gives each token its group's change, so the maps stay whole."""

    def __init__(self, block, groups, is_first):
        super().__init__()
        self.block, self.groups, self.is_first = block, groups, is_first

    def forward(self, tokens):
        if self.is_first:
            self.groups[:] = [similar_groups(tokens)]
        members = self.groups[0]
        means = members @ tokens / members.sum(dim=2, keepdim=True)
        return tokens + members.mT @ (self.block(means) - means)


def similar_groups(tokens, kept=96):
    """Return (images, groups, tokens). A quarter of the grid and the least similar other tokens each lead a group."""
    patches = nn.functional.normalize(tokens[:, 1:].float(), dim=2)
    grid = torch.arange(256).view(16, 16)[::2, ::2].flatten()
    likeness = (patches @ patches[:, grid].mT).amax(dim=2).index_fill(1, grid, -2)
    leaders = patches.take_along_dim(likeness.topk(kept, largest=False).indices[..., None], dim=1)
    groups = nn.functional.pad((patches @ leaders.mT).argmax(dim=2) + 1, (1, 0))
    return nn.functional.one_hot(groups, kept + 1).mT.float() + 1e-9


def merged_after_block_2(net):
    groups = []
    for place in range(2, len(net.blocks)):
        net.blocks[place] = Merged(net.blocks[place], groups, is_first=place == 2)


ARMS = {f"{size} px": (size, "pooled", None) for size in (224, 182, 168, 154, 140, 112)} | {
    "224 px, 96 tokens after block 2": (224, "pooled", merged_after_block_2),
    "224 px, cut at block 9": (224, "block9", None),
    "224 px, plain attention": (224, "pooled", None),
    "224 px, 8 bits": (224, "pooled", in_8_bits),
}


def accuracy_on(split, branch, features, labels):
    train, scored = split[0], np.concatenate(split[1:])
    task, folds = Classification(tuple(map(str, np.unique(labels)))), Folds(labels[train], np.arange(len(train)))
    targets = nn.functional.one_hot(torch.from_numpy(labels[train]))
    probe = Probe(task=task, targets=targets, weights=torch.ones(len(train)), folds=folds, rows=train)
    weights = kernel_weights(probe.kernels(features), probe.ridge, prior=_prior_weights([branch]))
    with torch.no_grad():
        answers = probe.fit_head(features, weights)[0](tensors(features, scored)).argmax(dim=1)
    return np.mean(answers.numpy() == labels[scored])


def attention_of(arm):
    """Every arm but one leaves attention to torch, as timm does."""
    return nullcontext() if "plain attention" in arm else mock.patch.object(kernels, "_MOST_TOKENS", 0)


def branch_of(arm):
    size, cut, change = ARMS[arm]
    stages = (encoder := open_encoder(EncoderSettings(size=size))).stages_through(cut)
    if change:
        change(encoder.net)
    return Branch(encoder, [*stages, *(stage + CELLS for stage in stages if stage != "pooled")])


def measure(task, arm):
    branch, (files, names) = branch_of(arm), pool(task)
    store, labels = build_store(open_images(files.tolist()), branch.size), np.unique(names, return_inverse=True)[1]
    with attention_of(arm):
        features = FeatureExtractor(Inference.on("cpu"), cache="none")([branch], store)
    splits = [redrawn_split(task, names, np.random.default_rng(seed)) for seed in range(SPLITS)]
    return {"accuracy": [accuracy_on(each, branch, features, labels) for each in splits]}


def speed(arm):
    """The median, lowest and highest ratio to timm's network at 224 px, in the same precision and batches."""
    branch, peer, inference = branch_of(arm), open_encoder(EncoderSettings()).net.eval(), Inference.on("cpu")

    def ours():
        with attention_of(arm):
            return sum(len(each[0]) for each in inference.run(branch, branch, images(branch.size)))

    def theirs():
        with torch.no_grad(), torch.autocast("cpu", enabled=inference.dtype == torch.bfloat16):
            return sum(len(peer(batch)) for batch in images(224))

    def images(size):
        return torch.rand(12, 3, size, size).split(4)

    ours(), theirs()
    return race(ours, {"timm": theirs}, rounds=3)["ratio"]["timm"]


def summary(own, usual):
    gains = 100 * (np.array([own[name]["accuracy"] for name in TASKS]) - [usual[name]["accuracy"] for name in TASKS])
    return {
        "gain": dict(zip(TASKS, gains.mean(axis=1).tolist(), strict=True)),
        "mean gain": gains.mean(),
        "its standard error over the splits": gains.mean(axis=0).std(ddof=1) / SPLITS**0.5,
    }


if __name__ == "__main__":
    tasks = arguments(__doc__).parse_args().data / "tasks"
    torch.set_num_threads(1)
    keep_freed_memory()
    results = {
        arm: {name: remembered(RUNS / f"{name} {arm}.json", partial(measure, tasks / name, arm)) for name in TASKS}
        for arm in ARMS
    }
    record("cheaper-features", {arm: summary(results[arm], results["224 px"]) | {"speed": speed(arm)} for arm in ARMS})
