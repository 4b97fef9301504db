"""Training on a GPU, on generated images and with no download: against synthetic tensors, and against torchvision.

`--rehearse` runs a tiny version on the CPU, which checks the script and measures nothing.
"""

import os
from functools import partial

import numpy as np
import peers
import torch
from common import arguments, empty_cache, record
from PIL import Image
from racing import Pretraining, race

# objective, encoder, size, batch, images, epochs
WORK = {"byol": ("byol", "resnet18", 96, 512, 20_480, 3), "sl-mlp": ("softmax", "resnet50", 224, 256, 5_120, 3)}


def generated(folder, count, side):
    random = np.random.default_rng(0)
    for number in range(count):
        (own := folder / str(number % 10)).mkdir(parents=True, exist_ok=True)
        blobs = Image.fromarray(random.integers(0, 256, (side // 8, side // 8, 3), np.uint8))
        blobs.resize((side, side), Image.BICUBIC).save(own / f"{number}.jpg")
    return folder


class Synthetic:
    """The same batch at every step, already on the device."""

    def __init__(self, live, batch_size):
        self.labels, self.views = live.labels, live.prepare(np.arange(batch_size), 0)()

    def prepare(self, rows, epoch):
        return lambda: self.views


def measure(device, objective, encoder, size, batch_size, images, epochs):
    with empty_cache() as scratch:
        folder = generated(scratch / "images", images, size if size < 224 else 256)
        ours = Pretraining(
            folder, objective, encoder=encoder, size=size, batch_size=batch_size, epochs=epochs, device=device
        )
        live = ours.views()
        ours.train(live)  # lets cuDNN pick its kernels
        others = {"synthetic": partial(ours.train, Synthetic(live, batch_size))}
        if objective == "byol":
            for name, tuned in (("torchvision", False), ("torchvision, channels-last, bfloat16", device == "cuda")):
                peer = peers.PlainBYOL(folder, size, channels_last=tuned, bfloat16=tuned, device=device)
                peer.epoch(batch_size, 0, 1)
                others[name] = partial(peer.epoch, batch_size, os.cpu_count())
        return race(partial(ours.train, live), others)


if __name__ == "__main__":
    parser = arguments(__doc__, data=False)
    parser.add_argument("--rehearse", action="store_true")
    if parser.parse_args().rehearse:
        print({name: list(measure("cpu", *work[:2], 32, 4, 10, 1)["ratio"]) for name, work in WORK.items()})
    elif not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    else:
        record("gpu", {name: measure("cuda", *work) for name, work in WORK.items()})
