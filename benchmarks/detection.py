"""regraft's detector beside torchvision's fine-tuning tutorial, with the same encoder and time; and an overfit.

`facades` takes twice `--minutes`. Run it on a quiet machine. It resumes from runs/detection, an arm at a time.
"""

import io
import json
import time
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path

import timm
import torch
import torchvision
from common import arguments, command, empty_cache, record, remembered
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d, box_convert

import regraft

ENCODER, ANNOTATIONS = "resnet18.a1_in1k", "_annotations.coco.json"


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


def example(folder, coco, image_id):
    objects = [each for each in coco.imgToAnns[image_id] if min(each["bbox"][2:]) > 0]
    image, masks = image_of(folder, coco, image_id), torch.stack([torch.from_numpy(coco.annToMask(o)) for o in objects])
    boxes = box_convert(torch.tensor([each["bbox"] for each in objects], dtype=torch.float32), "xywh", "xyxy")
    if torch.rand(()) < 0.5:
        image, masks, boxes[:, [0, 2]] = image.flip(2), masks.flip(2), image.shape[2] - boxes[:, [2, 0]]
    return image, {"boxes": boxes, "masks": masks, "labels": torch.tensor([each["category_id"] for each in objects])}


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
        rows = zip(
            box_convert(found["boxes"], "xyxy", "xywh").tolist(),
            found["labels"].tolist(),
            found["scores"].tolist(),
            strict=True,
        )
        results += [
            {"image_id": image_id, "bbox": box, "category_id": label, "score": score} for box, label, score in rows
        ]
    return box_scores(facades, results) | {"steps": steps}


def box_scores(facades, results):
    """Both arms go through pycocotools alike."""
    with redirect_stdout(io.StringIO()):
        truth = COCO(facades / "test" / ANNOTATIONS)
        scorer = COCOeval(truth, truth.loadRes(results), "bbox")
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return {"box_ap": scorer.stats[0], "box_ap50": scorer.stats[1]}


def ours(facades, minutes, runs):
    """Its time also covers starting up, and scoring the images that it holds out."""
    model, drawn = runs / "model", runs / "drawn"
    _, seconds = command(
        "fit", facades / "train", "--encoder", ENCODER, "--time", f"{minutes}m", "--out", model, "--overwrite"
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
        scores = regraft.evaluate(regraft.fit(*data, encoder=ENCODER, epochs=300, size=480, lr=1e-3), *data)
    return {"box_ap50": scores.box_ap50, "mask_ap50": scores.mask_ap50}


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("name", choices=["facades", "overfit"])
    parser.add_argument("--minutes", type=float, default=45)
    options = parser.parse_args()
    facades, runs = options.data / "coco" / "facades", Path(f"runs/detection/{options.minutes:g}")
    if options.name == "overfit":
        record("detection-overfit", overfit(options.data / "coco" / "coco32"))
    else:
        arms = {
            "tutorial": lambda: tutorial(facades, options.minutes),
            "regraft": lambda: ours(facades, options.minutes, runs),
        }
        record("detection-facades", {name: remembered(runs / f"{name}.json", work) for name, work in arms.items()})
