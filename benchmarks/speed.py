"""regraft beside its peers on a CPU. Run it on a quiet machine. Name some benchmarks to run only those."""

import io
import json
import statistics
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import peers
import torch
from common import arguments, as_files, command, empty_cache, parquet_rows, record
from PIL import Image
from racing import Apart, Pretraining, best_loader, race, rate

import regraft
from regraft.core.allocator import keep_freed_memory
from regraft.core.settings import EncoderSettings
from regraft.data.sources import open_images, open_splits
from regraft.data.store import build_store
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor
from regraft.networks.augment.presets import preset_named
from regraft.networks.augment.views import Viewer, as_images
from regraft.networks.encoders.encoder import PIXELS, Encoder, EncoderSpec
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.runtime.inference import Inference
from regraft.research.diagnosis.linear_evaluation import CENTRE_CROP, PROTOCOLS
from regraft.train.launching import launch

HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


def views(data, scratch):
    """Both of BYOL's views, normalised, on one thread."""
    sources = {
        32: parquet_rows(data / "cifar100" / "train.parquet", 10)[0],
        96: parquet_rows(data / "imagenette96" / "train.parquet", 50)[0],
        224: [path.read_bytes() for path in sorted(data.glob("tasks/aerial/unlabelled/*"))[:192]],
    }
    torch.set_num_threads(1)
    keep_freed_memory()  # as in training; lightly gets it too
    return {size: views_at(size, encoded) for size, encoded in sources.items()}


def views_at(size, encoded):
    images, theirs = [Image.open(io.BytesIO(each)).convert("RGB") for each in encoded], peers.lightly_views(size)
    viewer, preset = Viewer(build_store(open_images(images), size), size, torch.device("cpu")), preset_named("byol")
    normalise = Encoder(EncoderSpec(PIXELS, size)).normalised

    def ours():
        batches = [rows for _ in range(3) for rows in np.array_split(np.arange(len(images)), len(images) // 64)]
        pairs = (viewer.prepare(rows, [preset.first, preset.second], (key,))() for key, rows in enumerate(batches))
        return sum(len(normalise(view)) for pair in pairs for view in pair)

    ours()
    return race(ours, {"lightly": lambda: sum(len(theirs(image)) for image in images)}, rounds=5)


def training(ours, make_peer, name, batch_size):
    ours.epoch()  # loads the kernel, and lets oneDNN pick its own
    plain, tuned = Apart(make_peer), Apart(make_peer, channels_last=True, bfloat16=HAS_BFLOAT16)
    loader = best_loader(plain, [batch_size])
    tuning = "channels-last, bfloat16" if HAS_BFLOAT16 else "channels-last"
    figures = race(
        ours.epoch, {name: partial(plain.epoch, *loader), f"{name}, {tuning}": partial(tuned.epoch, *loader)}
    )
    if not HAS_BFLOAT16:  # emulated, and so slow that one small batch must do
        emulated = make_peer(channels_last=True, bfloat16=True)
        figures["per_second"][f"{name}, channels-last, bfloat16"] = round(rate(partial(emulated.epoch, 4, 0, 1)), 2)
    return figures | {"peer_workers": loader[1], "waiting_for_input": round(max(ours.waiting[1:]), 4)}


def byol(data, scratch):
    folder = as_files(data / "imagenette96" / "train.parquet", 13, scratch / "images")
    ours = Pretraining(folder, "byol", size=96, batch_size=64, device="cpu")
    return training(ours, partial(peers.LightlyBYOL, folder, 96), "lightly", 64)


def supervised(data, scratch):
    folder = as_files(data / "cifar100" / "train.parquet", 13, scratch / "images")
    ours = Pretraining(folder, "softmax", size=32, stem_stride=4, batch_size=128, device="cpu")
    return training(ours, partial(peers.PlainSupervised, folder, 32), "torchvision", 128)


def features(data, scratch):
    folder, encoder = data / "tasks" / "steel" / "train", open_encoder(EncoderSettings())
    extract = partial(FeatureExtractor(Inference.on("cpu")), [Branch(encoder, ["pooled"])])
    peer = Apart(peers.TransformersDINOv2, folder)
    mixed = peers.TransformersDINOv2(folder, bfloat16=True)

    def ours():
        with empty_cache():
            return len(extract(build_store(open_splits(folder)["train"], 224))[0])

    store = build_store(open_splits(folder)["train"], 224)
    with torch.no_grad():
        exact = mixed.model(encoder.normalised(as_images(torch.from_numpy(store.take(np.arange(len(store)))))))
    cosine = torch.cosine_similarity(torch.from_numpy(extract(store)[0]), exact.pooler_output).min()
    loader = best_loader(peer, [4, 16])
    figures = race(ours, {"transformers": partial(peer.epoch, *loader)})
    work = partial(mixed.epoch, *loader) if HAS_BFLOAT16 else partial(mixed.epoch, 2, 0, 1)
    figures["per_second"]["transformers, bfloat16"] = round(rate(work), 2)
    return figures | {"peer_batch_and_workers": loader, "lowest_cosine": round(float(cosine), 6)}


def reading(data, scratch):
    """A real photograph, enlarged to 12 megapixels and given a sensor's noise."""
    photo = np.asarray(Image.open(data / "formats" / "exif" / "Landscape_1.jpg").resize((4000, 3000), Image.BICUBIC))
    noisy = (photo + np.random.default_rng(0).normal(0, 3, photo.shape)).clip(0, 255).astype(np.uint8)
    (folder := scratch / "images" / "a").mkdir(parents=True)
    for number in range(48):
        Image.fromarray(np.roll(noisy, 7 * number, axis=1)).save(folder / f"{number}.jpg", quality=90)

    def ours():
        with empty_cache():
            return len(build_store(open_splits(folder.parent)["train"], 224))

    peer = peers.Reading(folder.parent)
    figures = race(ours, {"torchvision": partial(peer.epoch, *best_loader(peer, [4]))}, rounds=5)
    return figures | {"megabytes_a_file": round((folder / "0.jpg").stat().st_size / 1e6, 1)}


def cached_views(data, scratch):
    """The whole of `fit`, on 20 labels a class. Each round has a seed of its own."""
    train, test = (parquet_rows(data / "imagenette96" / f"{s}.parquet", n) for s, n in (("train", 20), ("test", 100)))
    settings = {"encoder": "resnet50.a1_in1k", "size": 96, "cut": "layer3", "head": "cct-2/3x1", "epochs": 100}
    models, waiting = {"cached": [], "live": []}, []

    def fit(arm, **views):
        with empty_cache() as folder:
            models[arm].append(
                regraft.fit(*train, out=folder / "m", holdout=0, seed=len(models[arm]), **settings, **views)
            )
            rows = [json.loads(line) for line in (folder / "m" / "metrics.jsonl").open()]
        waiting.append(sum(row["input_seconds"] for row in rows) / sum(row["seconds"] for row in rows))
        return 100 * len(train[0])

    figures = race(partial(fit, "cached"), {"live": partial(fit, "live", cached_views=0)}, rounds=2)
    accuracy = {
        arm: [round(regraft.evaluate(model, *test).accuracy, 4) for model in own] for arm, own in models.items()
    }
    return figures | {"accuracy": accuracy, "waiting_for_input": round(max(waiting), 4)}


def linear_evaluation(data, scratch):
    """Six rates at once, against six runs of one rate: with their feature extraction, and on ready features."""
    images = open_splits(as_files(data / "imagenette96" / "train.parquet", 100, scratch / "images"))["train"]
    encoder, store = open_encoder(EncoderSettings(encoder="resnet18.a1_in1k", size=64)), build_store(images, 96)
    extract, protocol = (
        partial(
            FeatureExtractor(Inference.on("cpu"), cache="none").augmented, Branch(encoder, ["pooled"]), view=CENTRE_CROP
        ),
        PROTOCOLS["linear"],
    )
    (ready,) = extract(store)

    def run(grids, extracting):
        for rates in grids:
            own = extract(store)[0] if extracting else ready
            replace(protocol, rates=rates).choose([own], own, images.labels, np.arange(len(own)), launch("cpu"))
        return 1

    one_by_one = [[each] for each in protocol.rates]
    return {
        name: race(partial(run, [protocol.rates], extracting), {"six runs": partial(run, one_by_one, extracting)})
        for name, extracting in (("with extraction", True), ("on ready features", False))
    }


def help_page(data, scratch):
    seconds = [command("--help")[1] for _ in range(15)]
    return {"seconds": [round(f(seconds), 3) for f in (statistics.median, min, max)]}


def one_prediction(data, scratch):
    """The whole command for an image that is not in the cache, beside the import that it cannot do without."""
    steel = data / "tasks" / "steel"
    command("fit", steel / "train", "--out", scratch / "model")
    image = next((steel / "unlabelled").iterdir())

    def ours():
        command("predict", scratch / "model", image)
        return 1

    def peer():
        subprocess.run([sys.executable, "-c", "import timm"], check=True)
        return 1

    return race(ours, {"import timm": peer}, rounds=5)


BENCHMARKS = {
    "views": views,
    "byol": byol,
    "supervised": supervised,
    "features": features,
    "reading": reading,
    "cached-views": cached_views,
    "linear-evaluation": linear_evaluation,
    "help": help_page,
    "one-prediction": one_prediction,
}

if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(BENCHMARKS))
    options = parser.parse_args()
    if len(options.names) == 1:
        with empty_cache() as scratch:
            record(f"speed-{options.names[0]}", BENCHMARKS[options.names[0]](options.data, scratch))
    else:  # a process each, so that none warms or tunes the next
        for name in options.names or BENCHMARKS:
            subprocess.run([sys.executable, __file__, options.data, name], check=True)
