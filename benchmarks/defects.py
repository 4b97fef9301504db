"""The anomaly task: accuracy beside anomalib's PatchCore, stated figures over redrawn splits, and cost."""

import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import arguments, command, empty_cache, pool, record, remembered, remembering_patches
from drawn_faults import SETS, write_set
from PIL import Image
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve

import regraft
from regraft.core.allocator import keep_freed_memory
from regraft.data.sources import open_images
from regraft.data.store import build_store
from regraft.pipeline.exporting.running import onnx_seconds
from regraft.tasks.alarm import Alarm, operating_point
from regraft.tasks.anomaly.entry import ANOMALY
from regraft.tasks.entry import LabelledData
from regraft.tasks.statistics.tolerance import threshold_with_share_below

REAL = ("commutators", "bottles")
ASKED = {"false_alarms": 0.05, "recall": 0.9}
HIGH_RECALL = 0.95  # more than a dozen defects can show
DEFECT_SCORES = {  # beside normal images that score as a standard normal distribution
    "normal": stats.Normal(mu=5, sigma=2),
    "wide": stats.Normal(mu=8, sigma=4),
    "close": stats.Normal(mu=2.5, sigma=1),
    "log-normal": 6 * stats.exp(stats.Normal(mu=0, sigma=0.7)),
    "uniform": stats.Uniform(a=1, b=13),
    "heavy tails": 6 + 1.5 * stats.make_distribution(stats.t)(df=3),
    "some faint": stats.Mixture([stats.Normal(mu=2, sigma=1.2), stats.Normal(mu=8, sigma=2)], weights=[0.15, 0.85]),
    "some unseen": stats.Mixture([stats.Normal(mu=0.5, sigma=1), stats.Normal(mu=8, sigma=2)], weights=[0.08, 0.92]),
}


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


def high_recall(scores: np.ndarray, is_defect: np.ndarray, recall_at: Callable, false_alarms_at: Callable) -> dict:
    """What the threshold for HIGH_RECALL does, and what it would if the defects' tail alone set it."""
    known, defects = (scores, is_defect, np.arange(len(scores))), scores[is_defect]
    point = operating_point(Alarm(normal="good", recall=HIGH_RECALL).threshold(*known), *known)
    figures = {"high_stated_recall": point.recall, "high_bound_holds": recall_at(point.threshold) >= point.least_recall}
    tail = threshold_with_share_below(defects, 1 - HIGH_RECALL, len(defects))
    for name, threshold in (("high", point.threshold), ("tail_alone", tail)):
        figures |= {f"{name}_recall": recall_at(threshold), f"{name}_false_alarms": false_alarms_at(threshold)}
    return {name: float(value) for name, value in figures.items()}


def tails() -> dict:
    random, runs = np.random.default_rng(0), {}
    for count in (10, 20, 100):
        is_defect = np.arange(40 + count) >= 40
        for shape, defects in DEFECT_SCORES.items():
            draws = np.hstack([random.normal(size=(500, 40)), defects.sample((500, count), rng=random)])
            tries = [high_recall(own, is_defect, defects.ccdf, stats.Normal().ccdf) for own in draws]
            runs |= {shape: tries} if count == 10 else {}
            runs.setdefault(f"all, from {count} defects", []).extend(tries)
    return summarised(runs)


def summarised(runs: dict[str, list[dict]]) -> dict:
    return {
        name: {key: {"mean": np.mean(values := [run[key] for run in own]), "sd": np.std(values)} for key in own[0]}
        for name, own in runs.items()
    }


def tried(model: regraft.AnomalyModel, images: list, is_defect: np.ndarray) -> dict:
    """What a model states, beside what new images give."""
    scores, truth = (np.array([row[key] for row in model.out_of_fold]) for key in ("score", "truth"))
    new = np.array([row.score for row in model.predict(images)])
    figures = {"auroc": roc_auc_score(is_defect, new), "stated_auroc": model.validation.auroc}
    figures["stated_less_true"] = figures["stated_auroc"] - figures["auroc"]
    return figures | promises(scores, truth == "defect", new, is_defect) | from_ten_defects(new, is_defect)


def from_ten_defects(scores: np.ndarray, is_defect: np.ndarray) -> dict:
    """Draw ten defects and half of the good images to set the threshold for HIGH_RECALL, and try it on the others."""
    random, runs = np.random.default_rng(0), []
    for _ in range(200):
        good, bad = (random.permutation(scores[is_defect == kind]) for kind in (False, True))
        known = np.append(good[::2], bad[:10])
        shares = (lambda threshold, rest=rest: np.mean(rest > threshold) for rest in (bad[10:], good[1::2]))
        runs.append(high_recall(known, np.arange(len(known)) >= len(known) - 10, *shares))
    return {key: np.mean([run[key] for run in runs]) for key in runs[0]}


def redrawn(files: np.ndarray, is_defect: np.ndarray, seed: int) -> dict:
    """Fit on 30 good images and 12 defects at a low resolution, and try the thresholds on 70 others."""
    random = np.random.default_rng(seed)
    good, bad = (random.permutation(np.flatnonzero(is_defect == kind)) for kind in (False, True))
    train, new = np.append(good[:30], bad[:12]), np.append(good[30:70], bad[12:42])
    model = regraft.fit(files[train].tolist(), np.where(is_defect[train], "defect", "good"), task="anomaly", size=224)
    return tried(model, files[new].tolist(), is_defect[new])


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
    return summarised(runs)


def classifiers(data: Path, work: Path, draws: int) -> dict:
    runs = [
        remembered(work / f"{task}-{seed}.json", partial(redrawn_classifier, *pool(data / "tasks" / task), seed))
        for task in ("aerial", "flowers", "steel", "textures")
        for seed in range(draws)
    ]
    return summarised({"classifiers": runs})


def road_crops(files: list[Path], good: int, defects: int) -> tuple[list, np.ndarray]:
    """The first sound and cracked crops of 160 px. Those from one photo look alike, and no group says so."""
    crops = {False: [], True: []}
    for file in files:
        image, mask = np.array(Image.open(file)), np.array(Image.open(file.parents[1] / "masks" / f"{file.stem}.png"))
        for top, left in product((0, 160), (0, 160, 320)):
            window = np.s_[top : top + 160, left : left + 160]
            if not 0 < (cracked := (mask[window] == 1).sum()) < 100:
                crops[bool(cracked)].append(image[window])
    step = 1 if defects <= 10 else len(crops[True]) // defects  # those to be scored come from all photos
    return crops[False][:good] + crops[True][::step][:defects], np.arange(good + defects) >= good


def students(data: Path, work: Path, latency: str | None) -> dict:
    """The teachers of the real sets are scored by `accuracy`. Their heads teach nothing, so six images do here."""
    roads = [file for split in ("train", "test") for file in sorted(data.glob(f"masks/cracks/{split}/images/*"))]
    sets = {"cracks": (road_crops(roads[:40], 20, 10), road_crops(roads[40:], 50, 50))}
    sets |= {name: [files_and_truth(data / "defects" / name / split) for split in ("train", "test")] for name in REAL}

    def student(name: str, with_defects: bool) -> dict:
        (images, is_defect), (new, is_new_defect) = sets[name]
        rows = np.flatnonzero(with_defects | ~is_defect)
        images, labels = [images[row] for row in rows], np.where(is_defect[rows], "defect", "good")
        count = 6 if name in REAL else len(rows)  # a real set is sorted by folder, so its last six images are good
        teacher = regraft.fit(images[-count:], labels[-count:], task="anomaly")
        models = {"student": regraft.distill(teacher, images, labels, latency=latency)}
        models |= {} if name in REAL else {"teacher": teacher}
        with mock.patch("time.perf_counter", time.process_time):
            figures = {"onnx_cpu_seconds": onnx_seconds(models["student"]), "frame": models["student"].frame}
        for role, model in models.items():
            rows = model.predict(list(new))
            is_flagged = np.array([row.label == "defect" for row in rows])
            figures[role] = ranking(is_new_defect, np.array([row.score for row in rows])) | {
                "stated_auroc": model.validation.auroc,
                "recall": is_flagged[is_new_defect].mean(),
                "false_alarms": is_flagged[~is_new_defect].mean(),
            }
        return figures

    figures = {}
    for name in sets:
        with remembering_patches():
            figures[name] = {
                arm: remembered(
                    work / f"student-{name}-{arm}-{latency}.json", partial(student, name, arm == "with defects")
                )
                for arm in ("with defects", "good alone")
            }
    return figures


def cost(data: Path) -> dict:
    """From an empty cache."""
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
    return figures


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("part", choices=["accuracy", "thresholds", "classifiers", "students", "tails", "cost"])
    parser.add_argument("--work", type=Path, default=Path("work"), help="where finished runs are kept, to resume")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--latency", help="that the students must meet")
    flags = parser.parse_args()
    flags.work.mkdir(parents=True, exist_ok=True)
    parts = {
        "accuracy": partial(accuracy, flags.data, flags.work),
        "thresholds": partial(thresholds, flags.data, flags.work, flags.draws),
        "classifiers": partial(classifiers, flags.data, flags.work, flags.draws),
        "students": partial(students, flags.data, flags.work, flags.latency),
        "tails": tails,
        "cost": partial(cost, flags.data),
    }
    record(f"defects-{flags.part}", parts[flags.part]())
