"""`distill` beside its teacher and a direct fit of the same encoder, and what its projector, cut and exports change.

It resumes from runs/distill. `design` reads no test image. `students` and `searched` are timed, and `searched`
shares its teachers with tasks.py.
"""

import io
import json
import sys
import time
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import tasks
from common import TASKS, arguments, pool, record, redrawn_split, remembered
from PIL import Image

import regraft
from regraft.core.allocator import keep_freed_memory
from regraft.core.settings import DEFAULT_STUDENT
from regraft.pipeline import distill
from regraft.pipeline.exporting.running import Session
from regraft.tasks.whole_image.distilling.student import graft_head

RUNS = Path("runs/distill")
SEEDS, PROJECTORS, CUTS = range(3), ("none", "linear", "mlp"), ("pooled", "stage5", "stage4")
TIMED_SET = "flowers"
DESIGN_TASKS, SHORT = ("aerial", "sketches"), {"size": 128, "epochs": 8, "cached_views": 0}


def kept(name, work, *given):
    return remembered(RUNS / f"{name}.json", partial(work, *given))


def design_run(task, seed, projector):
    """One training serves every cut. The projector "untrained" leaves the encoder as it was pretrained."""
    files, labels = pool(task)
    split = redrawn_split(task, labels, np.random.default_rng(seed))
    train, (unlabelled, _), scored = ((list(files[rows]), list(labels[rows])) for rows in split)
    teacher = regraft.fit(*train)
    settings = SHORT | ({"lr": 0, "epochs": 1} if projector == "untrained" else {"projector": projector})
    with mock.patch.object(distill, "graft_head", wraps=graft_head) as grafting:
        student = regraft.distill(teacher, *train, unlabelled=unlabelled, seed=seed, **settings)
    context, transfer = grafting.call_args.args
    models = {"teacher": teacher, CUTS[0]: student}
    for cut in CUTS[1:]:
        models[cut] = graft_head(replace(context, settings=replace(context.settings, cut=cut)), transfer).model
    scores = {name: regraft.evaluate(model, *scored) for name, model in models.items()}
    return {name: {"accuracy": own.accuracy, "loss": own.loss} for name, own in scores.items()}


def design(data, options):
    figures = {}
    for projector in ("untrained", *PROJECTORS):
        runs = [
            [
                kept(f"design {name} {seed} {projector}", design_run, data / "tasks" / name, seed, projector)
                for name in DESIGN_TASKS
            ]
            for seed in SEEDS
        ]
        figures[projector] = {
            model: {
                figure: [np.mean([run[model][figure] for run in own]) for own in runs]
                for figure in ("accuracy", "loss")
            }
            for model in runs[0][0]
        }
    return figures


def sets(data):
    return {name: data / "tasks" / name for name in TASKS} | {"pool": data / "pool" / "aerial"}


def teacher_of(name, folder, kind):
    if kind == "searched":
        arm, flags = tasks.search_arm(folder, "10m")
        tasks.fit_once(f"{name} {arm}", folder / "train", flags)
        return tasks.RUNS / f"{name} {arm}" / "model"
    if not (path := RUNS / f"{name} default teacher").exists():
        regraft.fit(folder / "train").save(path)
    return path


def student_run(name, folder, kind, limit):
    teacher, out = teacher_of(name, folder, kind), RUNS / f"{name} {kind} student"
    started = time.monotonic()
    regraft.distill(teacher, folder / "train", unlabelled=folder / "unlabelled", time=limit, out=out, overwrite=True)
    seconds, student = time.monotonic() - started, regraft.load(out)
    steps = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["step"]
    plan = json.loads((out / "plan.json").read_text())
    figures = {"limit": limit, "seconds": seconds, "steps": steps, "counts": plan["counts"]}
    figures |= {"stated": student.validation.accuracy, "interval": student.validation.interval}
    models = {"student": student}
    if kind == "default":
        models["direct"] = regraft.fit(folder / "train", encoder=DEFAULT_STUDENT, size=student.network.size)
        models["teacher"] = regraft.load(teacher)
    return figures | {arm: regraft.evaluate(model, folder / "test").accuracy for arm, model in models.items()}


def students(data, options, kind="default"):
    chosen = {name: folder for name, folder in sets(data).items() if not options.sets or name in options.sets}
    figures = {
        name: kept(f"{name} {kind}", student_run, name, folder, kind, options.time) for name, folder in chosen.items()
    }
    rows = list(figures.values())
    return figures | {
        "mean": {key: np.mean([row[key] for row in rows]) for key, value in rows[0].items() if isinstance(value, float)}
    }


def searched(data, options):
    return students(data, options, kind="searched")


def exported(name, model, test):
    """Export in each form. What `export` says of an 8-bit file includes its accuracy on the test images."""
    figures, int8 = {}, {"int8": True, "images": test}
    forms = {"int8": int8} | ({"usual": {}, "portable": {"portable": True}} if name.startswith(TIMED_SET) else {})
    for form, flags in forms.items():
        path, said = RUNS / f"{name} {form}.onnx", io.StringIO()
        try:
            with redirect_stderr(said):
                regraft.export(model, path, overwrite=True, **flags)
        except regraft.RegraftError as error:
            figures[form] = {"refused": str(error).partition(" was ")[2]}
        else:
            lines = [line for line in said.getvalue().splitlines() if line.startswith(("The file ch", "Multi"))]
            figures[form] = {"megabytes": path.stat().st_size / 1e6, "said": lines}
    return figures


def milliseconds(sizes):
    """The files take turns, so that a drift in the machine's speed affects all alike."""
    sessions = {path: Session(path.read_bytes(), threads=1) for path in sizes}
    rounds = [{path.stem: 1000 * sessions[path].seconds(size) for path, size in sizes.items()} for _ in range(5)]
    return {name: sorted(each[name] for each in rounds) for name in rounds[0]}


def in_runtimes(model, path, files):
    """Each runtime's answers beside those of `predict`, and OpenCV's also with its own decoding and resizing."""
    sys.modules["openvino_telemetry"] = None  # OpenVINO then reports nothing to its makers
    import cv2
    import onnxruntime
    import openvino

    size, expected = (model.network.size,) * 2, model.probabilities(files)
    by_pillow = [np.asarray(Image.open(file).convert("RGB").resize(size, Image.Resampling.BICUBIC)) for file in files]
    by_opencv = [cv2.resize(cv2.imread(str(file))[..., ::-1], size, interpolation=cv2.INTER_AREA) for file in files]
    session, net = onnxruntime.InferenceSession(path), cv2.dnn.readNetFromONNX(str(path))
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def in_opencv(image):
        net.setInput(image)
        return net.forward("probabilities")

    figures = {}
    for name, run, images in (
        (f"ONNX Runtime {onnxruntime.__version__}", lambda image: session.run(None, {"images": image})[0], by_pillow),
        (f"OpenVINO {openvino.__version__[:8]}", lambda image: compiled(image)["probabilities"], by_pillow),
        (f"OpenCV {cv2.__version__}", in_opencv, by_pillow),
        ("OpenCV, with its own resizing", in_opencv, by_opencv),
    ):
        found = np.concatenate(
            [run(np.ascontiguousarray(each.transpose(2, 0, 1)[None], np.float32) / 255) for each in images]
        )
        changed = int((found.argmax(axis=1) != expected.argmax(axis=1)).sum())
        figures[name] = {"images": len(files), "changed": changed, "largest_gap": float(abs(found - expected).max())}
    return figures


def exports(data, options):
    """This needs the students that `searched` has made. The default models stand beside them."""
    folders = sets(data)
    models = {f"{name} student": (RUNS / f"{name} searched student", folder) for name, folder in folders.items()}
    for name in (TIMED_SET, "aerial"):
        models[f"{name} default"] = teacher_of(name, folders[name], "default"), folders[name]
    figures = {
        name: kept(f"{name} exports", exported, name, path, own / "test") for name, (path, own) in models.items()
    }
    sizes, photographs = {}, sorted((data / "tasks" / TIMED_SET).glob("test/*/*"))
    for name, files in ((f"{TIMED_SET} student", photographs), (f"{TIMED_SET} default", photographs[::7])):
        model = regraft.load(models[name][0])
        sizes |= dict.fromkeys(sorted(RUNS.glob(f"{name} *.onnx")), model.network.size)
        figures[name]["runtimes"] = kept(f"{name} runtimes", in_runtimes, model, RUNS / f"{name} portable.onnx", files)
    return figures | {"milliseconds": kept("milliseconds", milliseconds, sizes)}


if __name__ == "__main__":
    parts = {"design": design, "students": students, "searched": searched, "exports": exports}
    parser = arguments(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--time", default="10m", help="for each student")
    parser.add_argument("--sets", nargs="+")
    options = parser.parse_args()
    keep_freed_memory()
    record(f"distill-{options.part}", parts[options.part](options.data, options))
