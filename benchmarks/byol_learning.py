"""Whether regraft's BYOL learns as fast as lightly's, with the same images and settings.

Both train a ResNet-18 for a few epochs on 2,000 of STL-10's training images. A linear probe is scored on the other 500.
"""

import copy
import json
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import peers
import torch
from common import arguments, as_files, empty_cache, over_seeds, record
from lightly.loss import NegativeCosineSimilarity
from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead
from lightly.models.utils import get_weight_decay_parameters, update_momentum
from lightly.utils.scheduler import CosineWarmupScheduler, cosine_schedule
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import regraft
from regraft.core.allocator import keep_freed_memory

SIZE, EPOCHS, BATCH_SIZE, RATE = 96, 8, 64, 3e-4
TARGET_MOMENTUM = 1 - 20 / 248  # regraft's default for a run of these 248 steps
STAGES = ("layer2", "layer3", "layer4")


def write_splits(data: Path, folder: Path) -> Path:
    """Write the training images, and move every fifth of a class to the split that the probe is scored on."""
    for class_folder in as_files(data / "stl10" / "train.parquet", 500, folder / "train").iterdir():
        (scored := folder / "test" / class_folder.name).mkdir(parents=True)
        for path in sorted(class_folder.iterdir())[::5]:
            path.rename(scored / path.name)
    return folder


def untrained(images: Path, out: Path, seed: int) -> tuple[Path, list[float]]:
    return saved(peers.resnet18(), out), []


def with_regraft(images: Path, out: Path, seed: int) -> tuple[Path, list[float]]:
    settings = {"objective": "byol", "encoder": "resnet18", "scratch": True, "size": SIZE, "seed": seed}
    settings |= {"epochs": EPOCHS, "warmup_epochs": 1, "batch_size": BATCH_SIZE, "lr": RATE, "lr_batch_size": 0}
    settings |= {"target_momentum": TARGET_MOMENTUM, "snapshots": 0, "precision": "float32", "device": "cpu"}
    regraft.pretrain(images, out=out, **settings)
    return out, [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def with_lightly(images: Path, out: Path, seed: int) -> tuple[Path, list[float]]:
    """Pretrain with lightly's BYOL, with its hyperparameters set to those that regraft's run has."""
    views = peers.lightly_views(SIZE, sigmas=(0.1 * SIZE / 224, 2 * SIZE / 224))
    loader = DataLoader(ImageFolder(images, views), BATCH_SIZE, shuffle=True, drop_last=True)
    online = nn.Sequential(peers.resnet18(), BYOLProjectionHead(512, 4096, 256)).to(memory_format=torch.channels_last)
    predictor, target = BYOLPredictionHead(256, 4096, 256), copy.deepcopy(online).requires_grad_(False)
    groups = [
        {"params": parameters, "lr": rate, "weight_decay": decay}
        for part, rate in ((online, RATE), (predictor, 10 * RATE))
        for parameters, decay in zip(get_weight_decay_parameters([part]), (0.05, 0), strict=True)
    ]
    optimiser, distance, steps = torch.optim.AdamW(groups), NegativeCosineSimilarity(), EPOCHS * len(loader)
    schedule = CosineWarmupScheduler(optimiser, len(loader), steps)

    losses = []
    for _ in range(EPOCHS):
        for (first, second), _ in loader:
            loss = sum(distance(predictor(online(a)), target(b)) for a, b in ((first, second), (second, first)))
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            update_momentum(online, target, cosine_schedule(len(losses), steps, TARGET_MOMENTUM, 1))
            losses.append(4 + 2 * loss.item())  # the BYOL paper's scale, which regraft reports

    plain = ImageFolder(images, transforms.Compose([transforms.ToTensor(), peers.NORMALISE]))
    update_bn(DataLoader(plain, BATCH_SIZE, shuffle=True), online[0])
    return saved(online[0], out), np.reshape(losses, (EPOCHS, -1)).mean(axis=1).tolist()


def saved(network: nn.Module, out: Path) -> Path:
    torch.save(network.state_dict(), path := out.with_suffix(".pth"))
    return path


def measure(data: Path, arm: str, seed: int) -> dict:
    torch.manual_seed(seed)
    np.random.seed(seed)  # lightly's blur draws from NumPy's global generator
    with empty_cache() as scratch:
        images = write_splits(data, scratch / "images")
        encoder, losses = ARMS[arm](images / "train", scratch / "encoder", seed)
        ranking = regraft.diagnose(encoder, images, size=SIZE, device="cpu").ranking
    accuracies = {each.stage: each.test_accuracy for each in ranking if each.stage in STAGES}
    return {"probe": fmean(accuracies.values()), **accuracies, "loss_by_epoch": losses}


ARMS = {"untrained": untrained, "regraft": with_regraft, "lightly": with_lightly}

if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--out", type=Path, default=Path("studies/byol-learning"), help="where finished runs are kept")
    given = parser.parse_args()
    keep_freed_memory()
    figures = {arm: over_seeds(partial(measure, given.data, arm), range(3), str(given.out / arm)) for arm in ARMS}
    record("byol-learning", figures)
