"""How well, and in what time, detectors find and count objects. Run it on a quiet machine; it resumes from runs/.

accuracy  fit with no flags or with --minutes, scored on the test images
peers     fit with no flags and for 10 minutes, then our Faster R-CNN and DETR for --minutes; it skips recorded runs
splits    the figures that fit states beside those on new images, over redrawn splits
export    the ONNX file's boxes beside those of predict, for the models of `accuracy`
facades   our Mask R-CNN beside torchvision's fine-tuning tutorial, each for --minutes
overfit   a Mask R-CNN on eight images
"""

import argparse
import io
import json
import resource
import time
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict
from functools import partial
from itertools import count, product
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from common import RESULTS, arguments, command, empty_cache, hardware, record, remembered, remembering_patches
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d, box_convert

import regraft
from regraft.core.allocator import keep_freed_memory

ENCODER, ANNOTATIONS = "resnet18.a1_in1k", "_annotations.coco.json"
SETS = {"blood": "boxes/blood", "tanks": "boxes/tanks", "boards": "boxes/boards", "facades": "coco/facades"}
RUNS, DETR = Path("runs/detection"), "facebook/detr-resnet-50"
KEPT = ("images", "box_ap", "box_ap50", "mask_ap", "mask_ap50", "count_error", "constant_count_error")
KEPT += ("box_ap_interval", "box_ap50_interval", "count_error_interval")


def figures_of(scores):
    return scores and {name: value for name, value in asdict(scores).items() if name in KEPT}


def fitted(folder, model, *flags):
    """The time is that of the whole command, from its start to the report."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    _, seconds = command("fit", folder / "train", "--out", model, "--overwrite", *flags)
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    scores = {"stated": regraft.load(model).validation, "test": regraft.evaluate(model, folder / "test")}
    return {name: figures_of(own) for name, own in scores.items()} | {"seconds": seconds, "cpu_seconds": cpu_seconds}


def detr(folder, minutes):
    """Its makers' recipe: AdamW at 1e-4 and a tenth for the backbone, clipping at 0.1, flips, a drop at two thirds.

    Images keep their size, as the makers' 800 px would leave it few steps.
    """
    from transformers import DetrForObjectDetection

    torch.manual_seed(0)
    train, test = (COCO(folder / split / ANNOTATIONS) for split in ("train", "test"))
    labels = {number: str(number) for number in range(max(train.cats) + 1)}
    model = DetrForObjectDetection.from_pretrained(DETR, id2label=labels, ignore_mismatched_sizes=True).train()
    groups = [[p for name, p in model.named_parameters() if ("backbone" in name) == own] for own in (False, True)]
    optimiser = torch.optim.AdamW([{"params": group} for group in groups], weight_decay=1e-4)
    normalised = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    started, steps = time.monotonic(), 0
    while (done := (time.monotonic() - started) / (60 * minutes)) < 1:
        for group, rate in zip(optimiser.param_groups, (1e-4, 1e-5), strict=True):
            group["lr"] = rate * (0.1 if done > 2 / 3 else 1)
        optimiser.zero_grad()
        for row in torch.randperm(len(train.imgs))[:2]:
            image, target = example(folder / "train", train, list(train.imgs)[row], with_masks=False)
            shares = box_convert(target["boxes"], "xyxy", "cxcywh") / torch.tensor(image.shape[:0:-1]).repeat(2)
            model(normalised(image)[None], labels=[{"class_labels": target["labels"], "boxes": shares}]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimiser.step()
        steps += 1
    results = []
    for image_id in test.imgs:
        image = image_of(folder / "test", test, image_id)
        with torch.no_grad():
            found = model.eval()(normalised(image)[None])
        boxes = box_convert(found.pred_boxes[0], "cxcywh", "xyxy") * torch.tensor(image.shape[:0:-1]).repeat(2)
        results += results_of(image_id, boxes, *found.logits[0].softmax(dim=1)[:, :-1].max(dim=1))
    return box_scores(folder, results) | {"steps": steps}


def redrawn(folder, seed):
    """Fit on as many images as the set trains on, drawn from all of its images, and score on the rest."""
    splits = {split: json.loads((folder / split / ANNOTATIONS).read_text()) for split in ("train", "test")}
    pool = [(split, image) for split, content in splits.items() for image in content["images"]]
    order = np.split(np.random.default_rng(seed).permutation(len(pool)), [len(splits["train"]["images"])])
    with empty_cache() as scratch:
        for name, rows in zip(splits, order, strict=True):
            (scratch / name).mkdir()
            content = {"categories": splits["train"]["categories"], "images": [], "annotations": []}
            for row in rows.tolist():
                split, image = pool[row]
                (scratch / name / f"{row}.jpg").symlink_to((folder / split / image["file_name"]).resolve())
                content["images"].append(image | {"id": row, "file_name": f"{row}.jpg"})
                own = [each for each in splits[split]["annotations"] if each["image_id"] == image["id"]]
                content["annotations"] += [each | {"image_id": row} for each in own]
            (scratch / name / ANNOTATIONS).write_text(json.dumps(content))
        model = regraft.fit(scratch, seed=seed)
    return {"stated": figures_of(model.validation), "test": figures_of(model.test)}


def export_agreement(folder, model, images):
    """For each box of predict in float32, the furthest edge of the file's nearest box of that class, in pixels."""
    import onnxruntime

    from regraft.networks.runtime.inference import Inference

    detector, gaps, same_counts = regraft.load(model), [], 0
    detector.inference = Inference.on("cpu", "float32")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(regraft.export(detector, f"{model}.onnx", overwrite=True), options)
    for file in sorted((folder / "test").glob("*.jpg"))[:images]:
        pixels = np.asarray(Image.open(file).convert("RGB"))
        (boxes,), (labels,) = session.run(["boxes", "labels"], {"images": pixels[None]})
        rows = detector.predict([file])
        same_counts += sorted(labels[labels >= 0]) == sorted(detector.classes.index(row["label"]) for row in rows)
        for row in rows:
            corners = np.reshape(row["bbox"], (2, 2)).cumsum(axis=0).ravel()
            alike = boxes[labels == detector.classes.index(row["label"])]
            gaps.append(float(np.abs(alike - corners).max(axis=1).min(initial=max(pixels.shape))))
    figures = {"boxes": len(gaps), "within_a_pixel": sum(gap <= 1 for gap in gaps), "median_gap": np.median(gaps)}
    return figures | {"images": images, "images_with_the_same_counts": same_counts}


def tutorial_model(classes):
    """What torchvision's pretrained Mask R-CNN is made of: frozen BatchNorm, three stages that train, all defaults."""
    resnet = torchvision.models.resnet18(norm_layer=FrozenBatchNorm2d)
    resnet.load_state_dict(timm.create_model(ENCODER, pretrained=True).state_dict())
    for frozen in (resnet.conv1, resnet.layer1):
        frozen.requires_grad_(False)
    return MaskRCNN(
        BackboneWithFPN(resnet, {f"layer{n + 1}": str(n) for n in range(4)}, [64, 128, 256, 512], 256), classes
    )


def image_of(folder, coco, image_id):
    return torchvision.io.decode_image(folder / coco.imgs[image_id]["file_name"], "RGB") / 255


def example(folder, coco, image_id, with_masks=True):
    objects = [each for each in coco.imgToAnns[image_id] if min(each["bbox"][2:]) > 0]
    image = image_of(folder, coco, image_id)
    masks = torch.stack([torch.from_numpy(coco.annToMask(o)) for o in objects]) if with_masks else image[:0]
    sizes = torch.tensor([each["bbox"] for each in objects], dtype=torch.float32).reshape(-1, 4)
    boxes, labels = box_convert(sizes, "xywh", "xyxy"), torch.tensor([each["category_id"] for each in objects]).long()
    if torch.rand(()) < 0.5:
        image, masks, boxes[:, [0, 2]] = image.flip(2), masks.flip(2), image.shape[2] - boxes[:, [2, 0]]
    return image, {"boxes": boxes, "masks": masks, "labels": labels}


def tutorial_steps(model, folder, coco):
    """SGD at 0.005 on batches of two, a warm-up over the first epoch, and a tenth of the rate every three."""
    optimiser = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], momentum=0.9, weight_decay=5e-4)
    ids = [image_id for image_id in coco.imgs if coco.imgToAnns[image_id]]
    for epoch in count():
        batches = torch.randperm(len(ids)).split(2)
        for step, rows in enumerate(batches):
            warm = 1 if epoch else 0.001 + 0.999 * step / (len(batches) - 1)
            optimiser.param_groups[0]["lr"] = 0.005 * warm * 0.1 ** (epoch // 3)
            images, targets = zip(*(example(folder, coco, ids[row]) for row in rows), strict=True)
            optimiser.zero_grad()
            sum(model(list(images), list(targets)).values()).backward()
            optimiser.step()
            yield


def tutorial(facades, minutes):
    torch.manual_seed(0)
    train, test = (COCO(facades / split / ANNOTATIONS) for split in ("train", "test"))
    model, steps, deadline = tutorial_model(max(train.cats) + 1), 0, time.monotonic() + 60 * minutes
    for _ in tutorial_steps(model, facades / "train", train):
        steps += 1
        if time.monotonic() > deadline:
            break
    results = []
    model.eval().roi_heads.mask_roi_pool = None  # only boxes are compared
    for image_id in test.imgs:
        with torch.no_grad():
            (found,) = model([image_of(facades / "test", test, image_id)])
        results += results_of(image_id, found["boxes"], found["scores"], found["labels"])
    return box_scores(facades, results) | {"steps": steps}


def results_of(image_id, corners, scores, labels):
    rows = zip(box_convert(corners, "xyxy", "xywh").tolist(), labels.tolist(), scores.tolist(), strict=True)
    return [{"image_id": image_id, "bbox": box, "category_id": label, "score": score} for box, label, score in rows]


def box_scores(folder, results):
    """Both arms go through pycocotools alike."""
    with redirect_stdout(io.StringIO()):
        truth = COCO(folder / "test" / ANNOTATIONS)
        scorer = COCOeval(truth, truth.loadRes(results), "bbox")
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return {"box_ap": scorer.stats[0], "box_ap50": scorer.stats[1]}


def ours(facades, minutes, runs):
    """Its time also covers starting up, and scoring the images that it holds out."""
    model, drawn = runs / "model", runs / "drawn"
    _, seconds = command(
        "fit", facades / "train", "--head", "mask-rcnn", "--time", f"{minutes}m", "--out", model, "--overwrite"
    )
    results = regraft.predict(model, facades / "test", draw=None if drawn.exists() else drawn)
    scores, last = regraft.evaluate(model, facades / "test"), (model / "metrics.jsonl").read_text().splitlines()[-1]
    own = {"evaluate": {name: getattr(scores, name) for name in ("box_ap", "box_ap50", "mask_ap", "mask_ap50")}}
    return box_scores(facades, results) | own | {"steps": json.loads(last)["step"], "seconds": seconds}


def overfit(coco32):
    """The first eight images, scored on themselves. They are flipped and rescaled in training."""
    content = json.loads((coco32 / "annotations" / "instances_train2017.json").read_text())
    content["images"] = content["images"][:8]
    ids = {image["id"] for image in content["images"]}
    content["annotations"] = [each for each in content["annotations"] if each["image_id"] in ids]
    with empty_cache() as folder:
        (folder / "eight.json").write_text(json.dumps(content))
        data = coco32 / "train2017", folder / "eight.json"
        scores = regraft.evaluate(regraft.fit(*data, head="mask-rcnn", epochs=300, size=480, lr=1e-3), *data)
    return {"box_ap50": scores.box_ap50, "mask_ap50": scores.mask_ap50}


def arms_of(name, options):
    """The work of one benchmark on one set, by the name that its result is kept under."""
    folder, minutes = options.data / SETS[name], options.minutes
    limit, model = (["--time", f"{minutes}m"], RUNS / f"{name}-{minutes:g}m") if minutes else ([], RUNS / name)
    if options.name == "accuracy":
        return {model.name: partial(fitted, folder, model, *limit)}
    if options.name == "export":
        return {model.name: partial(export_agreement, folder, model, options.images)}
    return {f"{name}-{seed}": partial(redrawn, folder, seed) for seed in range(options.splits)}


def peers(data, sets, lengths):
    """These take hours, so each run is recorded as it ends, with its hardware, and any machine can add the next."""
    path = RESULTS / "detection-peers.json"
    results = json.loads(path.read_text())["figures"] if path.exists() else {}
    arms = {f"{name}-default": partial(fitted, data / SETS[name], RUNS / name) for name in sets}
    arms |= {f"{name}-10m": partial(fitted, data / SETS[name], RUNS / f"{name}-10m", "--time", "10m") for name in sets}
    for minutes, name in product(lengths, sets):
        folder = data / SETS[name]
        flags = ("--head", "faster-rcnn", "--time", f"{minutes}m", "--epochs", 10_000)  # so that only the time ends it
        arms[f"{name}-faster-rcnn-{minutes:g}m"] = partial(fitted, folder, RUNS / "faster-rcnn", *flags)
        arms[f"{name}-detr-{minutes:g}m"] = partial(detr, folder, minutes)
    for arm, work in arms.items():
        if arm not in results:
            results[arm] = work() | {"hardware": hardware()}
            record(path.stem, results)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("name", choices=["accuracy", "peers", "splits", "export", "facades", "overfit"])
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--minutes", type=float, help="by default none; 3, 15 and 50 for peers; 45 for facades")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--images", type=int, default=20, help="that an export is compared on")
    options = parser.parse_args()
    keep_freed_memory()
    if options.name == "overfit":
        record("detection-overfit", overfit(options.data / "coco" / "coco32"))
    elif options.name == "peers":
        peers(options.data, options.sets, [options.minutes] if options.minutes else [3, 15, 50])
    elif options.name == "facades":
        facades, minutes = options.data / SETS["facades"], options.minutes or 45
        runs = RUNS / f"{minutes:g}"
        arms = {"tutorial": partial(tutorial, facades, minutes), "regraft": partial(ours, facades, minutes, runs)}
        record("detection-facades", {name: remembered(runs / f"{name}.json", work) for name, work in arms.items()})
    else:
        results = {}
        for name in options.sets:
            with remembering_patches() if options.name == "splits" else nullcontext():
                for arm, work in arms_of(name, options).items():
                    results[arm] = remembered(RUNS / options.name / f"{arm}.json", work)
        record(f"detection-{options.name}" + (f"-{options.minutes:g}m" if options.minutes else ""), results)
