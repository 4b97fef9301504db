"""What MoCo and SupCon share: queries from the network, keys from its momentum copy, and a queue of earlier keys."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from regraft.core.processes import gather, process_count, rank
from regraft.core.settings import PretrainSettings
from regraft.networks.encoders.encoder import Encoder
from regraft.research.objectives.pretraining import SHORT_RUNS, Pretraining
from regraft.research.objectives.target import Target

_NO_CLASS = -2  # the label of the random keys that a queue starts with


def similarities(queries: Tensor, keys: Tensor) -> Tensor:
    """Return the cosine similarities, (queries, keys), in float32 under any precision."""
    with torch.autocast(queries.device.type, enabled=False):
        return F.normalize(queries.float(), dim=1) @ F.normalize(keys.float(), dim=1).T


class Queue(nn.Module):
    """A ring buffer of the latest keys and their labels."""

    keys: Tensor
    labels: Tensor
    position: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", torch.randn(size, width))
        self.register_buffer("labels", torch.full((size,), _NO_CLASS))
        self.register_buffer("position", torch.tensor(0))

    def push(self, keys: Tensor, labels: Tensor) -> None:
        """Replace the oldest keys with those of every process."""
        keys, labels = gather(keys.float()), gather(labels)
        slots = (self.position + torch.arange(len(keys), device=keys.device)) % len(self.keys)
        self.keys.index_copy_(0, slots, keys)
        self.labels.index_copy_(0, slots, labels)
        self.position.add_(len(keys)).remainder_(len(self.keys))


class SplitBatchNorm(TorchFunctionMode):
    """Inside this context a training BatchNorm normalises each part of the batch alone, as several devices would."""

    def __init__(self, splits: int) -> None:
        super().__init__()
        self.splits = splits

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm or not kwargs["training"]:
            return func(*args, **(kwargs or {}))
        batch, *statistics = args
        count = max(1, min(self.splits, len(batch) // 2))
        # The backward pass of `tensor_split` would fill a tensor of the whole batch's size for each part.
        parts = batch.split([len(part) for part in batch.tensor_split(count)])
        options = kwargs | {"momentum": kwargs["momentum"] / len(parts)}  # the statistics update once per part
        return torch.cat([func(part, *statistics, **options) for part in parts])


class Contrast(Pretraining):
    """The base of MoCo and SupCon, with MoCo's shuffled BatchNorm.

    BatchNorm would give away which key belongs to a query, if both were normalised among the same images.
    So the batch is normalised in parts, and the keys are shuffled between the parts, and between the processes.
    """

    view_count = 2
    shares_batch_norm = False

    def __init__(self, encoder: Encoder, settings: PretrainSettings, classes: int, images: int) -> None:
        super().__init__(encoder, settings, classes, images)
        self.target = Target(self.encoder, self.projector)
        self.queue = Queue(min(max(settings.queue_size, settings.batch_size), images), self.projector.out_features)
        self.momentum = settings.target_momentum
        self.splits = max(1, settings.batch_norm_splits // process_count())

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return {**SHORT_RUNS, "augment": "crop-colour-blur"}

    def queries_and_keys(self, views: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        all_images = gather(views[1])
        # Every process uses the first process's permutation.
        order = gather(torch.randperm(len(all_images), device=all_images.device))[: len(all_images)]
        own = slice(rank() * len(views[1]), (rank() + 1) * len(views[1]))
        with SplitBatchNorm(self.splits):
            shuffled_keys = self.target(all_images[order[own]])
            queries = self.projector(self.encoder(views[0]))
        return queries, gather(shuffled_keys)[order.argsort()[own]]

    def after_step(self, progress: float) -> None:
        self.target.follow(self.encoder, self.projector, self.momentum)
