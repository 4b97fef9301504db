"""regraft's segmenter beside a U-Net on a pretrained ResNet-18 that gets the same CPU time, or a multiple of it.

An arm is 20 or 5 for that many masks; strokes; 10m for 20 masks with --time; unet-20, unet-5 or unet-20-x5, after the
arm whose time it gets; export, after 20; or redrawn-N, for N other splits of all 80 images. Figures are in percent,
over all test pixels. It resumes from runs/segmentation, and records every result that is there.
"""

import json
import resource
import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from common import arguments, command, empty_cache, record, remembered
from drawn_strokes import UNLABELLED, strokes
from PIL import Image
from sklearn.metrics import confusion_matrix

import regraft
from regraft.core.allocator import keep_freed_memory
from regraft.networks.runtime.inference import Inference

SETS, RUNS = ("streets", "cells", "steel", "cracks"), Path("runs/segmentation")
ARMS = ("20", "5", "strokes", "10m", "unet-20", "unet-5", "unet-20-x5", "export", "redrawn-5")
CROP, BATCH = 192, 4
FIRST_SPLIT = 5  # the reach of the interval was chosen on the splits before it


def pairs(folder):
    return [(file, folder / "masks" / f"{file.stem}.png") for file in sorted(folder.glob("images/*"))]


def pixels(file):
    return np.array(Image.open(file).convert("RGB"))


def classes_of(data):
    return len((data / "classes.txt").read_text().split())


def scores(masks, scored, classes):
    """The mean IoU and the mean error of a share, worked out without regraft."""
    matrices = []
    for mask, (_, file) in zip(masks, scored, strict=True):
        truth = np.asarray(Image.open(file))
        matrices.append(confusion_matrix(truth[truth != UNLABELLED], mask[truth != UNLABELLED], labels=range(classes)))
    total = sum(matrices)
    ious = 100 * total.diagonal() / (total.sum(0) + total.sum(1) - total.diagonal()).clip(1)
    error = np.mean([np.abs(each.sum(0) - each.sum(1)) / each.sum() for each in matrices])
    return {"mean_iou": ious[total.any(axis=1)].mean(), "ious": ious.tolist(), "share_error": 100 * error}


def fitted(data, train, scored, out, *flags, as_strokes=False):
    """The times are those of the whole command, with an empty cache."""
    with empty_cache() as folder:
        for name in ("images", "masks"):
            (folder / "data" / name).mkdir(parents=True)
        shutil.copy(data / "classes.txt", folder / "data")
        for number, (image, file) in enumerate(train):
            mask = np.asarray(Image.open(file))
            shutil.copy(image, folder / "data" / "images" / f"{number:03}.jpg")
            mask = strokes(mask, np.random.default_rng(number)) if as_strokes else mask
            Image.fromarray(mask).save(folder / "data" / "masks" / f"{number:03}.png")
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        seconds = command("fit", folder / "data", "--out", out, "--overwrite", *flags)[1]
        cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    model = regraft.load(out)
    figures = scores([row.mask for row in model.predict([image for image, _ in scored])], scored, classes_of(data))
    if (held_out := model.validation) and not held_out.lacking():
        figures |= {"stated": 100 * held_out.mean_iou, "stated_interval": [100 * end for end in held_out.interval]}
        figures |= {"stated_share_error": 100 * held_out.share_error}
    return figures | {"cpu_seconds": cpu_seconds, "seconds": seconds}


def random_crop(image, mask, random):
    side = min(round(CROP * np.exp(random.uniform(-0.3, 0.3))), *mask.shape)
    top, left = (random.integers(length - side + 1) for length in mask.shape)
    both = torch.cat([image, mask[None]])[None, :, top : top + side, left : left + side]
    both = both.flip(3) if random.random() < 0.5 else both
    return F.interpolate(both[:, :3], CROP, mode="bilinear"), F.interpolate(both[:, 3:], CROP, mode="nearest-exact")


def unet(data, train, scored, cpu_seconds):
    """AdamW with a cosine schedule on cross-entropy plus Dice. All its time goes into training."""
    import segmentation_models_pytorch as smp
    import timm

    torch.manual_seed(0)
    random, net = np.random.default_rng(0), smp.Unet("resnet18", encoder_weights=None, classes=classes_of(data))
    net.encoder.load_state_dict(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict())
    net.to(memory_format=torch.channels_last)
    mean, spread = (torch.tensor(each)[:, None, None] for each in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))

    def normalised(file):
        return (torch.from_numpy(pixels(file)).permute(2, 0, 1) / 255 - mean) / spread

    def logits(images):
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
            return net(images.contiguous(memory_format=torch.channels_last)).float().contiguous()

    examples = [(normalised(image), torch.from_numpy(np.array(Image.open(mask)))) for image, mask in train]
    optimiser = torch.optim.AdamW(net.parameters(), fused=True)
    dice, started, steps = smp.losses.DiceLoss("multiclass", ignore_index=UNLABELLED), time.process_time(), 0
    while (done := (time.process_time() - started) / cpu_seconds) < 1:
        optimiser.param_groups[0]["lr"] = 2e-3 * min((steps + 1) / 10, (1 + np.cos(np.pi * done)) / 2)
        crops = [random_crop(*examples[row], random) for row in random.integers(len(examples), size=BATCH)]
        images, masks = map(torch.cat, zip(*crops, strict=True))
        outputs, masks = logits(images), masks[:, 0].long()
        optimiser.zero_grad()
        (F.cross_entropy(outputs, masks, ignore_index=UNLABELLED) + dice(outputs, masks)).backward()
        optimiser.step()
        steps += 1

    @torch.no_grad()
    def mask_of(file):
        _, height, width = (image := normalised(file)).shape
        padded = F.pad(image[None], (0, -width % 32, 0, -height % 32), "reflect")
        return logits(padded)[0, :, :height, :width].numpy().argmax(0)

    net.eval()
    return scores([mask_of(image) for image, _ in scored], scored, classes_of(data)) | {"steps": steps}


def exported(run, scored):
    """The share of the pixels that ONNX Runtime gives the class that `predict` does, in five test images."""
    import onnxruntime

    files, options = [image for image, _ in scored[:5]], onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with empty_cache() as folder:
        session = onnxruntime.InferenceSession(regraft.export(run, folder / "model.onnx"), options)
    theirs = [session.run(["mask"], {"images": pixels(file)[None]})[0][0] for file in files]
    model, figures = regraft.load(run), {}
    for name, precision in (("agreement", "auto"), ("agreement_in_float32", "float32")):
        model.inference = Inference.on("cpu", precision)
        figures[name] = 100 * np.mean(np.equal(theirs, [row.mask for row in model.predict(files)]))
    return figures


def redrawn(data, every, splits):
    def one(seed):
        order = [every[row] for row in np.random.default_rng(seed).permutation(len(every))]
        return fitted(data, order[:20], order[20:], RUNS / f"{data.name} redrawn")

    seeds = range(FIRST_SPLIT, FIRST_SPLIT + splits)
    fits = [remembered(RUNS / "splits" / f"{data.name} {n}.json", partial(one, n)) for n in seeds]
    gaps = [each["stated"] - each["mean_iou"] for each in fits]
    held = [each["stated_interval"][0] <= each["mean_iou"] <= each["stated_interval"][1] for each in fits]
    return {"stated_less_true": np.mean(gaps), "spread": np.std(gaps, ddof=1), "coverage": 100 * np.mean(held)}


def measure(data, arm):
    train, test, out = pairs(data / "train"), pairs(data / "test"), RUNS / f"{data.name} {arm}"
    match arm.split("-"):
        case ["unet", count, *times]:
            ours = json.loads((RUNS / f"{data.name} {count}.json").read_text())["cpu_seconds"]
            return unet(data, train[: int(count)], test, ours * (int(times[0][1:]) if times else 1))
        case ["export"]:
            return exported(RUNS / f"{data.name} 20", test)
        case ["redrawn", splits]:
            return redrawn(data, train + test, int(splits))
        case ["strokes"]:
            return fitted(data, train[:5], test, out, as_strokes=True)
        case [count] if count.isdecimal():
            return fitted(data, train[: int(count)], test, out)
    return fitted(data, train, test, out, "--time", arm)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--arms", nargs="*", default=ARMS)
    parser.add_argument("--sets", nargs="+", default=SETS)
    given = parser.parse_args()
    keep_freed_memory()  # as regraft's command line does, so that the peer gains from it too
    (RUNS / "splits").mkdir(parents=True, exist_ok=True)
    for arm in given.arms:
        for name in given.sets:
            print(
                name, arm, remembered(RUNS / f"{name} {arm}.json", partial(measure, given.data / "masks" / name, arm))
            )
    record("segmentation", {file.stem: json.loads(file.read_text()) for file in sorted(RUNS.glob("*.json"))})
