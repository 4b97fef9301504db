import argparse
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import timm
import torch
import torchvision
from helpers import downloaded, opened
from safetensors.torch import save_file

import regraft
from regraft import RegraftError
from regraft.core.settings import DEFAULT_STUDENT
from regraft.networks.encoders import published
from regraft.networks.pooling import pooled_shape
from regraft.research.diagnosis.channels import exciting_images
from regraft.tasks.detection.rcnn.design import DetectorDesign, pyramid_stages
from regraft.tasks.detection.rcnn.network import build_detector

RESNET = ("stem", "layer1", "layer2", "layer3", "layer4", "pooled")
BLOCKS = ("block3", "block6", "block9", "block12", "pooled")
FIVE = ("stage1", "stage2", "stage3", "stage4", "stage5", "pooled")
FAMILIES = {
    "resnet10-narrow": (RESNET, 256),
    "resnet18-narrow": (RESNET, 256),
    "resnet10-slim": (RESNET, 128),
    "resnet18": (RESNET, 512),
    "resnet34": (RESNET, 512),
    "resnet50": (RESNET, 2048),
    "resnet101": (RESNET, 2048),
    "wide_resnet50_2": (RESNET, 2048),
    "wide_resnet101_2": (RESNET, 2048),
    "mobilenetv2_140": (FIVE, 1792),
    "efficientnet_b2": (FIVE, 1408),
    "convnext_tiny": ((*FIVE[:4], "pooled"), 768),
    "vit_tiny_patch16_224": (BLOCKS, 192),
    "facebook/dinov2-small": (BLOCKS, 384),
    "facebook/dinov2-base": (BLOCKS, 768),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_every_encoder_keeps_the_contract(name):
    encoder, images = opened(name, scratch=True, size=64, stem_stride=4).eval(), torch.rand(2, 3, 64, 64)
    stages, cut = encoder.stages, encoder.stages[-3]
    assert (stages, encoder.width) == FAMILIES[name]
    with torch.no_grad():
        maps = dict(zip(stages, encoder.maps(images, stages), strict=True))
        assert {stage: tuple(each.shape[1:]) for stage, each in maps.items()} == {s: encoder.shapes[s] for s in stages}
        torch.testing.assert_close(maps["pooled"].flatten(1), encoder(images))
        torch.testing.assert_close(encoder.maps(images, [cut, stages[0]]), [maps[cut], maps[stages[0]]])

    encoder.freeze_through(cut)
    encoder.train()(images).square().sum().backward()
    trained = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
    assert trained
    assert all(parameter.grad is not None for parameter in trained)
    with torch.no_grad():
        for parameter in trained:
            parameter += 0.1
        below, above = encoder.eval().maps(images, [cut, stages[-2]])
    assert torch.equal(below, maps[cut])
    assert not torch.equal(above, maps[stages[-2]])


@pytest.mark.parametrize(("stride", "side"), [(1, 4), (2, 2), (4, 1), (None, 2)])
def test_small_stems(stride, side):
    assert opened("resnet10-narrow", scratch=True, size=32, stem_stride=stride).shapes["layer4"] == (256, side, side)


def test_the_grid_of_a_resnet_50_is_the_literatures():
    shapes = [(64, 112, 112), (256, 56, 56), (512, 28, 28), (1024, 14, 14), (2048, 7, 7)]
    assert [pooled_shape(shape, "grid")[0] // shape[0] for shape in shapes] == [12**2, 6**2, 4**2, 3**2, 2**2]


@pytest.mark.hub
@pytest.mark.parametrize(("name", "size"), [("small", 224), ("small", 98), ("base", 56)])
@torch.no_grad()
def test_dinov2_agrees_with_transformers(name, size):
    from transformers import AutoModel

    encoder, images = downloaded(f"facebook/dinov2-{name}", size=size), torch.rand(1, 3, size, size)
    theirs = AutoModel.from_pretrained(f"facebook/dinov2-{name}")(
        (images - encoder.mean) / encoder.std, output_hidden_states=True
    )
    block, pooled = encoder.maps(images, ["block6", "pooled"])
    torch.testing.assert_close(pooled.flatten(1), theirs.pooler_output, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(block.flatten(2).mT, theirs.hidden_states[6][:, 1:], atol=1e-3, rtol=1e-3)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", DEFAULT_STUDENT])
def test_a_timm_encoder_has_its_published_weights(name):
    encoder, images = downloaded(f"timm/{name}"), torch.rand(1, 3, 64, 64)
    theirs = timm.create_model(name, pretrained=True, num_classes=0).eval()
    torch.testing.assert_close(encoder(images), theirs((images - encoder.mean) / encoder.std))


def test_a_failed_download_stops(monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(published, "try_to_load_from_cache", lambda *arguments, **options: None)
    monkeypatch.setattr(published, "hf_hub_download", offline)
    with pytest.raises(RegraftError, match=r"no route.*go online"):
        opened("facebook/dinov2-small")


@pytest.fixture
def refusing_hub(tmp_path, monkeypatch):
    """A local stand-in for the hub. It notes the `paths` asked for, and answers with its `status` and `code`."""
    hub = SimpleNamespace(paths=[], status=404, code="")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            hub.paths.append(self.path)
            self.send_response_only(hub.status)
            self.send_header("X-Error-Code", hub.code)
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield hub
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "cure"),
    [
        (403, "GatedRepo", "is gated.*hf auth login"),
        (403, "", "403.*refuses it"),
        (429, "", "429.*Wait"),
        (404, "RepoNotFound", "Check its name"),
        (404, "RevisionNotFound", "After the @"),
        (503, "", "Try again later"),
    ],
)
def test_each_refusal_of_the_hub_has_its_own_cure(refusing_hub, status, code, cure):
    refusing_hub.status, refusing_hub.code = status, code
    for name in ("someone/model", "test_resnet.r160_in1k"):  # regraft downloads the one, and timm the other
        with pytest.raises(RegraftError, match=cure) as caught:
            opened(name)
        assert "online" not in str(caught.value)


@pytest.mark.parametrize(
    "name",
    ["facebook/dinov2-small", published.SIGLIP, "timm/resnet18.a1_in1k", "test_resnet.r160_in1k", "someone/model"],
)
def test_a_named_revision_is_the_one_asked_for(refusing_hub, name):
    with pytest.raises(RegraftError, match="Cannot get"):
        published.published_weights(published.published_spec(f"{name}@v2"))
    downloads = [path for path in refusing_hub.paths if "/resolve/" in path]
    assert downloads
    assert all(f"{name}/resolve/v2/" in path for path in downloads)


@pytest.mark.parametrize(
    "name",
    [
        *(f"facebook/dinov2-{size}" for size in ("small", "base", "large")),
        *(published.SIGLIP, DEFAULT_STUDENT, "resnet18.a1_in1k", "timm/resnet50.a1_in1k"),
    ],
)
def test_our_own_choices_are_pinned_and_download_without_a_writable_home(name, tmp_path, monkeypatch):
    asked = {}

    def download(repository, file, **options):
        asked.update(options)
        raise ConnectionError

    (tmp_path / "home").touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "home" / "hub"))
    monkeypatch.setattr(published, "hf_hub_download", download)
    with pytest.raises(RegraftError):
        published.published_weights(published.published_spec(name))
    assert len(asked["revision"]) == 40
    assert asked["cache_dir"].parent.is_dir()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """A function that puts a timm model into an offline hub cache, as someone/model."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--someone--model"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)

    def publish(network, model_args):
        preprocessing = {"input_size": [3, 32, 32], "mean": [0, 0, 0], "std": [1, 1, 1]}
        config = {"architecture": "test_vit", "model_args": model_args, "pretrained_cfg": preprocessing}
        (snapshot / "config.json").write_text(json.dumps(config | {"num_classes": 0}))
        save_file(network.state_dict(), snapshot / "model.safetensors")

    return publish


def test_a_hub_models_own_arguments_are_used_and_saved(publish, photos, tmp_path):
    model_args = {
        "num_heads": 8,
        "global_pool": "max",
        "fc_norm": False,
        "img_size": 32,
    }  # they change no weight's shape
    theirs = timm.create_model("test_vit", num_classes=0, **model_args).eval()
    publish(theirs, model_args)
    regraft.fit(photos / "train", encoder="someone/model").save(tmp_path / "model")
    regraft.export(tmp_path / "model", tmp_path / "timm")
    exported = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True)
    images = torch.rand(2, 3, 32, 32)
    for ours in (opened("someone/model"), opened(tmp_path / "model"), exported):
        torch.testing.assert_close(ours.eval()(images), theirs(images))


@pytest.mark.parametrize(
    ("model_args", "message"),
    [
        ({"checkpoint_path": "other.pth"}, "checkpoint_path"),
        ({"in_chans": 1}, "three colours"),
        ({"new": 1}, "Upgrade"),
    ],
)
def test_arguments_that_cannot_be_followed_are_refused(publish, model_args, message):
    publish(torch.nn.Linear(1, 1), model_args)
    with pytest.raises(RegraftError, match=message):
        opened("someone/model")


def detector_on(encoder):
    stages = pyramid_stages(encoder)
    design = DetectorDesign(
        head="mask-rcnn",
        stages=stages,
        size=96,
        short_side=96,
        pyramid_width=8,
        anchor_sizes=[[16]] * (len(stages) + 1),
        anchor_ratios=[1],
        proposals=4,
        regions=4,
        detections=4,
    )
    return build_detector(encoder, design, classes=2).eval()


@pytest.mark.parametrize("size", [32, 40])
@pytest.mark.parametrize("height", [20, 40, 66])
def test_a_flat_first_image_does_not_set_the_scales_of_roi_pooling(size, height):
    detector = detector_on(opened("resnet10-narrow", scratch=True, size=size, stem_stride=4))
    detector([torch.rand(3, height, 96)])
    for pooling in (detector.roi_heads.box_roi_pool, detector.roi_heads.mask_roi_pool):
        assert pooling.scales == [1 / 4, 1 / 8, 1 / 16, 1 / 32]
        assert (pooling.map_levels.k_min, pooling.map_levels.k_max) == (2, 5)


def test_swin_draws_its_channels_and_is_refused_as_a_detector():
    encoder = opened("swin_tiny_patch4_window7_224", scratch=True, size=64)
    assert exciting_images(encoder, "stage2", [0], torch.device("cpu"), steps=1).shape == (1, 64, 64, 3)
    with pytest.raises(RegraftError, match=r"one size only.*resnet18"):
        detector_on(encoder)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("resnet19", {}, "no encoder 'resnet19'"),
        ("resnet18.nonsense", {}, "no encoder"),
        ("resnet10-narrow", {}, "--scratch"),
        ("gone.pth", {}, "does not exist"),
        ("resnet18", {"stem_stride": 1}, "Add --scratch"),
        ("convnext_atto", {"scratch": True, "stem_stride": 1}, "no ResNet stem"),
        ("convnext_atto", {"scratch": True, "size": 8}, "--size"),
    ],
)
def test_faulty_encoder_settings(name, settings, message):
    with pytest.raises(RegraftError, match=message):
        opened(name, **settings)


@pytest.fixture(scope="module")
def resnet():
    return torchvision.models.resnet18().eval()


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def zeros(weights):
    return {key: torch.zeros_like(value) for key, value in weights.items()}


LAYOUTS = {
    "plain": lambda w: w,
    "compiled in DDP": lambda w: prefixed("module._orig_mod.", w),
    "MoCo": lambda w: {"state_dict": prefixed("module.encoder_k.", zeros(w)) | prefixed("module.encoder_q.", w)},
    "MoCo v3": lambda w: {"state_dict": prefixed("module.base_encoder.", w)},
    "DINO": lambda w: {
        "student": prefixed("module.backbone.", zeros(w)),
        "teacher": prefixed("backbone.", w),
        "args": argparse.Namespace(arch="resnet18"),
    },
    "solo-learn": lambda w: {"state_dict": prefixed("momentum_backbone.", zeros(w)) | prefixed("backbone.", w)},
    "MAE": lambda w: {"model": w | {"decoder_pred.weight": torch.zeros(1)}},
    "VISSL": lambda w: {"classy_state_dict": {"base_model": {"model": {"trunk": prefixed("_feature_blocks.", w)}}}},
}


@pytest.mark.parametrize("layout", [*LAYOUTS, "lightly", "safetensors"])
def test_other_projects_checkpoints(resnet, tmp_path, layout):
    trunk, path = torch.nn.Sequential(*list(resnet.children())[:-1]), tmp_path / "weights.pth"
    if layout == "safetensors":
        save_file(resnet.state_dict(), path := tmp_path / "weights.safetensors")
    elif layout == "lightly":
        torch.save({"state_dict": prefixed("backbone.", trunk.state_dict())}, path)
    else:
        torch.save(LAYOUTS[layout](resnet.state_dict()), path)
    encoder, images = opened(path, size=32).eval(), torch.rand(1, 3, 32, 32)
    assert encoder.spec.architecture == "resnet18"
    torch.testing.assert_close(encoder(images), trunk((images - encoder.mean) / encoder.std).flatten(1))
    path.unlink()


def test_architectures_are_told_apart_or_named(tmp_path):
    path = tmp_path / "weights.pth"
    torch.save(torchvision.models.resnet34().state_dict(), path)
    assert opened(path, size=32).spec.architecture == "resnet34"
    with pytest.raises(RegraftError, match=r"has no place for layer1\.2"):
        opened(f"resnet18={path}", size=32)
    torch.save(prefixed("module.base_encoder.", timm.create_model("vit_small_patch16_224").state_dict()), path)
    assert opened(path, size=32).net.blocks[0].attn.num_heads == 12


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_checkpoints_that_do_not_fit_are_refused_by_key(resnet, tmp_path):
    path, weights = tmp_path / "weights.pth", resnet.state_dict()
    for content, message in [
        (
            {key: value for key, value in weights.items() if key != "layer3.1.conv2.weight"},
            "lacks layer3.1.conv2.weight",
        ),
        (prefixed("my_backbone.", weights), "Its weights are: my_backbone.conv1.weight"),
        ({"model": weights, "extra": RunsCode(tmp_path / "ran")}, "could run code"),
    ]:
        torch.save(content, path)
        with pytest.raises(RegraftError, match=message):
            opened(path, size=32)
    assert not (tmp_path / "ran").exists()
