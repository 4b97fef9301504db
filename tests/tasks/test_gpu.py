"""Every task through every command on a CUDA device, which `--device auto` picks wherever there is one."""

import pytest
from helpers import TINY, write_scenes
from task_examples import EXAMPLES, USES

import regraft
from regraft.networks.runtime.inference import Inference
from regraft.tasks.registry import TASKS

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
ENCODERS = {"convolutional": {}, "transformer": {"encoder": "test_vit", "size": 64}}


def fitted(task, root, **settings):
    if task == "detection":
        pytest.importorskip("pycocotools")
    for seed, split in enumerate(("train", "test")):
        EXAMPLES[task].write(root / "data" / split, seed)
    settings = EXAMPLES[task].settings | settings
    return regraft.fit(root / "data", task=task, out=root / "model", device=DEVICE, **settings)


def assert_scores_alike_on_a_cpu(task, root):
    scores = []
    for device in (DEVICE, "cpu"):
        model = regraft.load(root / "model")
        model.inference = Inference.on(device, "float32")
        scores.append(getattr(regraft.evaluate(model, root / "data", device=device), EXAMPLES[task].leading_scores[0]))
    assert scores[0] == pytest.approx(scores[1], abs=0.01)


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("task", TASKS)
def test_a_model_scores_alike_on_a_gpu_and_on_a_cpu(task, encoder, tmp_path):
    fitted(task, tmp_path, **ENCODERS[encoder])
    assert_scores_alike_on_a_cpu(task, tmp_path)


@pytest.mark.parametrize("task", TASKS)
def test_a_fit_with_a_time_limit_scores_alike_too(task, tmp_path):
    fitted(task, tmp_path, time="10m", **ENCODERS["transformer"])
    assert_scores_alike_on_a_cpu(task, tmp_path)


@pytest.mark.parametrize(
    ("task", "ability"),
    [(task, ability) for task, entry in TASKS.items() for ability in USES if ability in entry.abilities],
    ids=lambda each: getattr(each, "name", each),
)
def test_a_model_on_a_gpu_does_what_it_declares_and_stays_usable(task, ability, tmp_path):
    if ability.name == "EXPORT":
        pytest.importorskip("onnxscript")
    model, images = fitted(task, tmp_path), tmp_path / "data" / "test"
    before = len(model.predict(images))
    assert USES[ability](model, images, tmp_path / "out")
    assert len(model.predict(images)) == before


@pytest.mark.parametrize("head", ["faster-rcnn", "mask-rcnn"])
def test_an_rcnn_learns_on_a_gpu(head, tmp_path):
    pytest.importorskip("pycocotools")
    scenes = write_scenes(tmp_path / "scenes", 8)
    regraft.fit(scenes, out=tmp_path / "model", device=DEVICE, head=head, epochs=30, **TINY | {"size": 96})
    for device in (DEVICE, "cpu"):
        assert regraft.evaluate(tmp_path / "model", scenes, device=device).box_ap50 > 0.3
