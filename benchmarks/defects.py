"""The anomaly task: accuracy beside anomalib's PatchCore, thresholds over redrawn splits, and cost."""

import hashlib
import resource
import shutil
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import arguments, command, empty_cache, pool, record, remembered
from drawn_faults import SETS, write_set
from PIL import Image
from sklearn.metrics import roc_auc_score, roc_curve

import regraft
from regraft.core.allocator import keep_freed_memory
from regraft.data.sources import open_images
from regraft.data.store import build_store
from regraft.features.tiled import TiledBranch
from regraft.tasks.alarm import Alarm, operating_point
from regraft.tasks.anomaly.entry import ANOMALY
from regraft.tasks.entry import LabelledData

REAL = ("commutators", "bottles")
ASKED = {"false_alarms": 0.05, "recall": 0.9}


def remembering_patches():
    """Extract each frame's patches once, however many fits read it. Timed runs are other processes."""
    known, extract = {}, TiledBranch.forward

    def forward(branch, frames):
        key = hashlib.sha256(frames.numpy().tobytes()).digest()
        if key not in known:
            known[key] = extract(branch, frames)
        return known[key]

    return mock.patch.object(TiledBranch, "forward", forward)


def files_and_truth(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    files = sorted(str(file) for kind in ("good", "defect") for file in folder.rglob(f"{kind}/*"))
    return np.array(files), np.array([Path(file).parent.name == "defect" for file in files])


def ranking(is_defect: np.ndarray, scores: np.ndarray) -> dict:
    false_alarms, recall, _ = roc_curve(is_defect, scores)
    return {"auroc": roc_auc_score(is_defect, scores), "false_alarms_at_95": false_alarms[recall >= 0.95].min()}


def ours(root: Path, train: Path) -> dict:
    model = regraft.fit(train, task="anomaly")
    test = ANOMALY.for_scoring(ANOMALY.read(LabelledData(root / "test"))["train"], model.classes)
    evaluation = model.evaluation(ANOMALY.decoded(test, lambda images: build_store(images, model.side, model.scale)))
    kept = {name: getattr(evaluation.scores, name) for name in ("recall", "false_alarms", "peak_on_mask")}
    return (
        ranking(model.task_definition.is_defect(evaluation.labelled), evaluation.outputs["score"])
        | kept
        | {"head": model.head}
    )


@torch.no_grad()
def patchcore(root: Path) -> dict:
    """anomalib's model with its defaults: a wide ResNet-50 at 256 px, and a coreset of a tenth."""
    from anomalib.models import Patchcore

    torch.manual_seed(0)
    peer, transform = Patchcore().model, Patchcore.configure_pre_processor().transform

    def read(file: str | Path) -> torch.Tensor:
        return transform(torch.from_numpy(np.array(Image.open(file).convert("RGB"))).permute(2, 0, 1)[None] / 255)

    peer.train().feature_extractor.eval()
    for file in sorted((root / "train" / "good").iterdir()):
        peer(read(file))
    peer.subsample_embedding(0.1)
    files, is_defect = files_and_truth(root / "test")
    return ranking(is_defect, np.array([float(peer.eval()(read(file)).pred_score) for file in files]))


def accuracy(data: Path, work: Path) -> dict:
    figures = {}
    for name in REAL:
        root = data / "defects" / name
        arms = {
            "with defects": partial(ours, root, root / "train"),
            "good alone": partial(ours, root, root / "train" / "good"),
            "PatchCore": partial(patchcore, root),
        }
        with remembering_patches():
            figures[name] = {arm: remembered(work / f"{name}-{arm}.json", run) for arm, run in arms.items()}
    return figures


def promises(scores: np.ndarray, is_defect: np.ndarray, new_scores: np.ndarray, is_new_defect: np.ndarray) -> dict:
    """What a threshold from held-out scores does on new images, for each way of asking for one."""
    figures, groups = {}, np.arange(len(scores))
    for name, share in ASKED.items():
        threshold = Alarm(normal="good", **{name: share}).threshold(scores, is_defect, groups)
        point = operating_point(threshold, scores, is_defect, groups)
        got = float(np.mean(new_scores[is_new_defect == (name == "recall")] > threshold))
        holds = got >= point.least_recall if name == "recall" else got <= point.most_false_alarms
        figures |= {name: got, f"{name}_bound_holds": float(holds)}
    return figures


def redrawn(files: np.ndarray, is_defect: np.ndarray, seed: int) -> dict:
    """Fit on 30 good images and 12 defects at a low resolution, and try the thresholds on 70 others."""
    random = np.random.default_rng(seed)
    good, bad = (random.permutation(np.flatnonzero(is_defect == kind)) for kind in (False, True))
    train, new = np.append(good[:30], bad[:12]), np.append(good[30:70], bad[12:42])
    model = regraft.fit(files[train].tolist(), np.where(is_defect[train], "defect", "good"), task="anomaly", size=224)
    scores, truth = (np.array([row[key] for row in model.out_of_fold]) for key in ("score", "truth"))
    new_scores = np.array([row.score for row in model.predict(files[new].tolist())])
    figures = {"auroc": roc_auc_score(is_defect[new], new_scores), "stated_auroc": model.validation.auroc}
    return figures | promises(scores, truth == "defect", new_scores, is_defect[new])


def redrawn_classifier(files: np.ndarray, labels: np.ndarray, seed: int) -> dict:
    """Fit a classifier on 80 images, with one of its classes as the normal one."""
    random = np.random.default_rng(seed)
    normal = random.choice(np.unique(labels))
    good, bad = (random.permutation(np.flatnonzero((labels == normal) == kind)) for kind in (True, False))
    train, new = np.append(good[:20], bad[:60]), np.append(good[20:], bad[60:])
    model = regraft.fit(files[train].tolist(), labels[train], normal=str(normal), recall=0.9)
    held_out, is_defect = model.held_out, model.task_definition.is_defect(model.held_out.labelled)
    odds = np.array([outputs["log_odds"] for _, outputs in model.each_image(open_images(files[new].tolist()))])
    return promises(held_out.outputs["log_odds"], is_defect, odds, labels[new] != normal)


def thresholds(data: Path, work: Path, draws: int) -> dict:
    keep_freed_memory()  # not beside PatchCore, whose coreset search then fragments the heap without bound
    runs = {}
    for name in (*SETS, REAL[0]):
        images = files_and_truth(data / "defects" / name if name in REAL else write_set(data, name, work / name))
        with remembering_patches():
            runs[name] = [
                remembered(work / f"{name}-{seed}.json", partial(redrawn, *images, seed)) for seed in range(draws)
            ]
    runs["all"] = [run for own in runs.values() for run in own]
    runs["classifiers"] = [
        remembered(work / f"{task}-{seed}.json", partial(redrawn_classifier, *pool(data / "tasks" / task), seed))
        for task in ("aerial", "flowers", "steel", "textures")
        for seed in range(draws)
    ]
    return {
        name: {key: {"mean": np.mean(values := [run[key] for run in own]), "sd": np.std(values)} for key in own[0]}
        for name, own in runs.items()
    }


def cost(data: Path) -> dict:
    """From an empty cache. The 2,000 good images are aerial scenes, enlarged to the usual resolution."""
    root = data / "defects" / REAL[0]
    with empty_cache() as folder:
        figures = {"fit_seconds": command("fit", root / "train", "--task", "anomaly", "--out", folder / "model")[1]}
        figures["megabytes"] = (folder / "model" / "model.safetensors").stat().st_size / 1e6
        model, seconds = regraft.load(folder / "model"), []
        for file in files_and_truth(root / "train")[0][:6]:
            started = time.perf_counter()
            model.predict(str(file))
            seconds.append(time.perf_counter() - started)
        figures["seconds_an_image"] = float(np.median(seconds))
        many = shutil.copytree(data / "pool" / "aerial" / "unlabelled", folder / "good")
        figures["fit_2000_seconds"] = command("fit", many, "--size", 448, "--out", folder / "many")[1]
    return figures | {"peak_gigabytes": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6}


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("part", choices=["accuracy", "thresholds", "cost"])
    parser.add_argument("--work", type=Path, default=Path("work"), help="where finished runs are kept, to resume")
    parser.add_argument("--draws", type=int, default=5)
    flags = parser.parse_args()
    flags.work.mkdir(parents=True, exist_ok=True)
    parts = {
        "accuracy": partial(accuracy, flags.data, flags.work),
        "thresholds": partial(thresholds, flags.data, flags.work, flags.draws),
        "cost": partial(cost, flags.data),
    }
    record(f"defects-{flags.part}", parts[flags.part]())
