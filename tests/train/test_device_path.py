"""The path that a GPU takes. It runs on CPU tensors everywhere, and on a CUDA device where there is one."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL_PROJECTOR, TINY, opened, striped_set

import regraft
from regraft.core.settings import PretrainSettings
from regraft.data.sources import open_splits
from regraft.data.store import build_store
from regraft.networks.augment.presets import preset_named
from regraft.networks.augment.views import Viewer
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.pooling import pool
from regraft.networks.runtime.inference import Inference
from regraft.networks.runtime.seeds import seeded
from regraft.research.objectives.table import OBJECTIVES
from regraft.train.batches import LiveViews
from regraft.train.launching import launch
from regraft.train.loop import Loop

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def store():
    return build_store(open_splits(*striped_set(8))["train"], 40)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("resident", [True, False])
def test_views_on_the_device_are_the_numba_kernels(store, device, resident):
    preset, rows = preset_named("moco-v2"), np.array([5, 0, 23, 9])
    on_device = Viewer(store, 32, torch.device(device), on_device=True, resident=resident)
    assert (on_device.resident is not None) == resident
    ours, theirs = (
        each.prepare(rows, [preset.first] * 2, (1,))() for each in (on_device, Viewer(store, 32, torch.device("cpu")))
    )
    torch.testing.assert_close(ours, theirs, atol=2e-3 if device == "cuda" else 1e-4, rtol=0, check_device=False)
    assert not torch.equal(*ours)


def loop_for(store, objective, device, **pinned):
    kind = OBJECTIVES[objective]
    settings = PretrainSettings.from_layers(
        kind.defaults({}), TINY, SMALL_PROJECTOR, {"batch_size": 8, "epochs": 2}, pinned
    )
    torch.manual_seed(0)
    fabric = launch(device, settings.precision)
    views = LiveViews(
        Viewer(store, 32, fabric.device, on_device=True, resident=True), preset_named("byol"), kind.view_count, 0
    )
    return Loop(kind(open_encoder(settings), settings, 3, len(store)), views, settings, fabric)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("objective", "optimiser"), [("byol", "lars"), ("supcon", "sgd"), ("moco", "sgd"), ("cosine", "adamw")]
)
def test_a_step_never_asks_the_device_for_a_value(store, objective, optimiser, device):
    loop = loop_for(store, objective, device, optimiser=optimiser)
    loop._step(*loop._prepare((0, np.arange(8)))())
    fetch = loop._prepare((0, np.arange(8, 16)))
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            loop._step(*fetch())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        with ValueReads() as reads:
            loop._step(*fetch())
        assert reads.names == []
    assert loop.losses[1] == 2


class ValueReads(torch.overrides.TorchFunctionMode):
    """The calls that would make the host wait, were the tensors on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__"):
            self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("device", DEVICES)
def test_compiling_changes_no_result(store, device, monkeypatch):
    if device == "cpu":  # the same tracing, without minutes in the compilers behind it
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    plain, compiled = (
        loop_for(store, "byol", device, compile=on, precision="float32", lr=1e-4, encoder="test_resnet").train()
        for on in (False, True)
    )
    assert [row["loss"] for row in compiled] == pytest.approx([row["loss"] for row in plain], rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "float16"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_pretraining_on_a_gpu(photos, tmp_path, objective, precision):
    settings = {
        "objective": objective,
        "precision": precision,
        "epochs": 4,
        "batch_size": 12,
        **TINY,
        **SMALL_PROJECTOR,
    }
    regraft.pretrain(photos, out=tmp_path, device="cuda", **settings)
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["probe_accuracy"] > 0.6
    assert regraft.diagnose(tmp_path, photos, device="cuda").ranking[0].test_accuracy > 0.8


@pytest.mark.gpu
@pytest.mark.parametrize("head", ["joined", "finetune", "cct-2/3x1"])
def test_a_model_fitted_on_a_gpu_predicts_on_a_cpu(photos, tmp_path, head):
    assert regraft.fit(photos, out=tmp_path, device="cuda", head=head, **TINY).test.accuracy > 0.8
    assert regraft.evaluate(tmp_path, photos, device="cpu").accuracy > 0.8


class OnMPS(torch.Tensor):
    """A CPU tensor that claims to be on an Apple GPU, and refuses what is unsafe there."""

    is_mps = True

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.adaptive_avg_pool2d and any(side % args[1] for side in args[0].shape[2:]):
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes.")
        assert func is not F.conv2d or args[0].is_contiguous()
        assert "roi_align" not in str(func)
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("shape", [(16, 16), (7, 7), (2, 2), (1, 1), (6, 6), (6, 7)])
def test_pooling_to_a_grid_on_mps_gives_what_adaptive_pooling_does(shape):
    maps = torch.randn(2, 5, *shape)
    ours = pool(maps.as_subclass(OnMPS), "mean", "layer1:3x3").cpu()
    torch.testing.assert_close(ours, F.adaptive_avg_pool2d(maps, 3).flatten(1))


def test_an_encoder_on_mps_sees_no_channels_last_images():
    encoder = opened("resnet10-narrow", scratch=True, size=32).eval()
    images = torch.rand(2, 32, 32, 3).permute(0, 3, 1, 2)
    torch.testing.assert_close(encoder(images.as_subclass(OnMPS)).cpu(), encoder(images))


def test_roi_pooling_leaves_mps_and_keeps_its_gradients():
    pytest.importorskip("torchvision")
    from regraft.tasks.detection.rcnn.network import _RoIPooling

    pooling = _RoIPooling(["layer1"], [4], cells=2)
    maps, boxes = torch.randn(1, 3, 8, 8, requires_grad=True), torch.tensor([[2.0, 2, 20, 30]])
    ours = pooling({"layer1": maps.as_subclass(OnMPS)}, [boxes.as_subclass(OnMPS)], [(32, 32)])
    torch.testing.assert_close(ours, pooling({"layer1": maps}, [boxes], [(32, 32)]))
    assert ours.requires_grad


def test_the_generator_of_mps_is_seeded_and_restored(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generator)
    monkeypatch.setattr(torch._C, "_has_mps", True)
    before, draws = generator.get_state(), []
    for seed in (1, 1, 2):
        with seeded(seed, device=torch.device("mps")):
            draws.append(torch.rand(1, generator=generator))
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(generator.get_state(), before)


def test_a_full_device_at_inference_names_the_cure():
    def work(batch):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9.06 GB)")

    with pytest.raises(regraft.RegraftError, match="--device to cpu"):
        list(Inference.on("cpu").run(torch.nn.Identity(), work, [0]))
