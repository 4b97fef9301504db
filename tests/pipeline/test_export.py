import json
import sys
from copy import deepcopy
from functools import cache, partial

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from helpers import TINY, measured_set, opened, striped_set, tagged_set
from PIL import Image
from sklearn.datasets import load_sample_images
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import regraft
import regraft.nn
from regraft import RegraftError
from regraft.features.branch import Branch
from regraft.pipeline.exporting import graphs, int8, to_onnx
from regraft.tasks.whole_image.learners import ridge
from regraft.tasks.whole_image.search import loop
from regraft.tasks.whole_image.search.proposals import pooling


@pytest.mark.parametrize("frame", [(224, 224), (41, 30), (150, 120), (100, 80), (120, 60), (90, 59), (90, 60)])
def test_a_graph_resizes_to_the_bytes_that_pillow_gives(frame):
    photo = load_sample_images().images[0][200:280, 150:250].copy()
    resized = graphs.resized_as_by_pillow(torch.from_numpy(photo)[None], frame, in_either_order=True)
    (ours,) = 255 * resized.permute(0, 2, 3, 1).numpy()
    theirs = np.asarray(Image.fromarray(photo).resize(frame, Image.Resampling.BICUBIC))
    assert np.isclose(ours, theirs, atol=1e-3).mean() > 0.995


def test_a_file_that_reads_patches_resizes_upright_and_lying_photos_as_predict_does(tmp_path):
    photo = load_sample_images().images[0]
    good = [photo[top : top + 64, 200:264] for top in range(0, 360, 60)]
    settings = TINY | {"encoder": "test_vit", "size": 64, "precision": "float32"}
    model = regraft.fit(good, ["good"] * len(good), task="anomaly", **settings)
    session = onnxruntime.InferenceSession(regraft.export(model, tmp_path / "model.onnx"))
    for height, width in ((70, 62), (62, 70)):
        batch = np.ascontiguousarray(photo[None, 230 : 230 + height, 100 : 100 + width])
        (scores,) = session.run(["score"], {"images": batch})
        assert scores == pytest.approx([model.predict(batch)[0].score], rel=1e-3)


def everything_kept(monkeypatch):
    def forced(propose):
        return lambda context, best: propose(context, best)._replace(least_gain=None)

    monkeypatch.setattr(loop, "TIMED", [forced(partial(pooling.propose_view, view)) for view in ("zoomed", "turned")])


@pytest.mark.parametrize(
    "settings",
    [
        {"time": "1h", "encoder": "test_vit", "size": 64, "cut": "block2"},
        {"head": "linear", "cut": "pixels"},
        {"head": "finetune", "epochs": 2},
        {"head": "vit-1/2", "cut": "layer2", "epochs": 2},
        {"head": "cct-1/3x1", "cut": "layer2", "epochs": 2},
    ],
    ids=lambda settings: settings.get("head", "searched"),
)
def test_onnx_answers_as_predict_does(tmp_path, monkeypatch, settings):
    everything_kept(monkeypatch)
    images, labels = striped_set(8)
    model = regraft.fit(images, np.array(["=a", "é", "猫"])[labels], **TINY | settings)
    session = onnxruntime.InferenceSession(regraft.export(model, tmp_path / "model.onnx"))
    assert tuple(json.loads(session.get_modelmeta().custom_metadata_map["classes"])) == model.classes
    for size, tolerance in (((settings.get("size", 32),) * 2, 1e-3), ((90, 70), 0.05)):
        batch = np.stack([Image.fromarray(image).resize(size) for image in striped_set(2, seed=1)[0]])
        (probabilities, unfamiliar, names), rows = session.run(None, {"images": batch}), model.predict(batch)
        assert probabilities.max(axis=1) == pytest.approx([row.confidence for row in rows], abs=tolerance)
        if tolerance == 1e-3:
            assert list(zip(names, unfamiliar, strict=True)) == [(row.label, row.unfamiliar) for row in rows]
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("labelled", [tagged_set, measured_set])
def test_onnx_gives_tags_and_numbers_as_predict_does(tmp_path, labelled):
    model, images = regraft.fit(*labelled(24), cut="stem", **TINY), labelled(4, seed=1)[0]
    session = onnxruntime.InferenceSession(regraft.export(model, tmp_path / "model.onnx"))
    outputs, rows = session.run(None, {"images": images}), model.predict(images)
    if model.task == "multilabel":
        assert [np.array(model.classes)[present].tolist() for present in outputs[1]] == [row.labels for row in rows]
    else:
        np.testing.assert_allclose(np.stack(outputs[:3], axis=1), [(r.value, r.low, r.high) for r in rows], atol=1e-3)


def photographs(count, seed):
    """Crops of scikit-learn's two sample photographs, in several shapes, and which of the two each is from."""
    random, photos = np.random.default_rng(seed), load_sample_images().images
    boxes = random.integers((0, 0, 90, 90), (200, 400, 220, 220), (count, 4))
    crops = [photos[number % 2][y : y + h, x : x + w] for number, (y, x, h, w) in enumerate(boxes)]
    return crops, np.arange(count) % 2


@cache
def enough_photographs():
    return photographs(120, seed=1)


def in_every_runtime(path, images, monkeypatch):
    """Yield the outputs of each runtime, going only by the description beside the file."""
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # OpenVINO then reports nothing to its makers
    import cv2
    import openvino

    about = json.loads(path.with_name(f"{path.name}.json").read_text("utf-8"))
    names, session, net = about["outputs"], onnxruntime.InferenceSession(path), cv2.dnn.readNetFromONNX(str(path))
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    squares = [Image.fromarray(image).resize((about["size"],) * 2, Image.Resampling.BICUBIC) for image in images]
    inputs = [np.ascontiguousarray(np.transpose(square, (2, 0, 1))[None], np.float32) / 255 for square in squares]
    for run in (
        lambda image: session.run(names, {"images": image}),
        lambda image: net.setInput(image) or net.forward(names),
        lambda image: list(map(compiled(image).__getitem__, names)),
    ):
        yield dict(zip(names, map(np.concatenate, zip(*map(run, inputs), strict=True)), strict=True))


@pytest.fixture(scope="module")
def mixed_model():
    """It has all that runtimes have stumbled over: two sizes, gates, GELU, uneven cells, and several views."""
    branches = [
        Branch(opened("test_vit", scratch=True, size=64), ["block1", "block1:3x3"]),
        Branch(opened("mobilenetv3_small_050", scratch=True, size=40), ["stage1"], views=["mirrored", "zoomed"]),
    ]
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(ridge, "first_candidate", lambda context, probe: ridge.candidate_of(context, probe, branches))
        return regraft.fit(*photographs(24, seed=0), precision="float32", **TINY | {"size": 64})


traced = cache(graphs.portable_graph)  # tracing takes seconds


@pytest.fixture
def traced_once(mixed_model, monkeypatch):
    monkeypatch.setattr(to_onnx, "portable_graph", lambda model: traced(mixed_model))


@pytest.mark.parametrize("is_int8", [False, True])
def test_a_portable_file_answers_as_predict_does_in_every_runtime(
    mixed_model, traced_once, tmp_path, monkeypatch, is_int8
):
    images, _ = photographs(12, seed=1)
    checked = dict(zip(("images", "labels"), enough_photographs(), strict=True), int8=True) if is_int8 else {}
    path = regraft.export(mixed_model, tmp_path / "model.onnx", portable=True, **checked)
    assert json.loads((tmp_path / "model.onnx.json").read_text())["classes"] == ["0", "1"]
    assert not [
        each for node in onnx.load(path).graph.node for each in node.attribute if each.name == "antialias" and each.i
    ]
    images.append(np.full((50, 60, 3), (255, 0, 255), np.uint8))
    unfamiliar = [row.unfamiliar for row in mixed_model.predict(images)]
    assert len(set(unfamiliar)) == 2
    for outputs in in_every_runtime(path, images, monkeypatch):
        np.testing.assert_allclose(
            outputs["probabilities"], mixed_model.probabilities(images), atol=0.02 if is_int8 else 1e-3
        )
        assert is_int8 or outputs["unfamiliar"].ravel().tolist() == unfamiliar
    path.unlink()
    with pytest.raises(RegraftError, match=r"model\.onnx\.json already exists"):
        regraft.export(mixed_model, path, portable=True)


def test_8_bit_graphs_are_a_third_of_the_size_and_nearly_exact(mixed_model):
    graph = traced(mixed_model)
    image = {"images": np.random.default_rng(0).random((1, 3, 64, 64), np.float32)}
    exact = onnxruntime.InferenceSession(graph.SerializeToString()).run(["probabilities"], image)
    for products in (False, True):
        rounded = int8.quantised(graph, products=products)
        onnx.checker.check_model(rounded, full_check=True)
        assert any(node.op_type == "MatMulInteger" for node in rounded.graph.node) == products
        before, after = (sum(each.ByteSize() for each in own.graph.initializer) for own in (graph, rounded))
        assert after < 0.4 * before
        outputs = onnxruntime.InferenceSession(rounded.SerializeToString()).run(["probabilities"], image)
        np.testing.assert_allclose(outputs, exact, atol=0.03)


@pytest.mark.parametrize(
    ("has_labels", "figures"),
    [(True, r"accuracy is \d+\.\d%, and the model's \d+\.\d%"), (False, r"for \d+ of 120 images.*give labelled")],
)
def test_an_8_bit_file_that_loses_too_much_is_refused(
    mixed_model, traced_once, tmp_path, monkeypatch, has_labels, figures
):
    images, labels = enough_photographs()
    settings = {"portable": True, "images": images, "labels": labels if has_labels else None}
    monkeypatch.setattr(
        int8, "_rounded", lambda *given, rounded=int8._rounded: (-rounded(*given)[0], rounded(*given)[1])
    )
    with pytest.raises(RegraftError, match=f"not written, as it loses more than one point.*{figures}"):
        regraft.export(mixed_model, tmp_path / "model.onnx", int8=True, **settings)
    assert not list(tmp_path.iterdir())
    assert regraft.export(mixed_model, tmp_path / "model.onnx", **settings).exists()


def test_8_bits_need_a_hundred_distinct_images(model_folder, tmp_path):
    images = np.concatenate([striped_set(20)[0]] * 2)
    with pytest.raises(RegraftError, match=r"60 distinct images cannot show .* Add 40 to"):
        regraft.export(model_folder, tmp_path / "model.onnx", int8=True, images=images)


def test_an_8_bit_answer_does_not_depend_on_its_batch():
    random, helper, FLOAT = np.random.default_rng(0), onnx.helper, onnx.TensorProto.FLOAT
    weight, tokens = random.normal(size=(64, 8)).astype(np.float32), random.normal(size=(2, 5, 64)).astype(np.float32)
    tokens[1] *= 100
    taken, given = (helper.make_tensor_value_info(name, FLOAT, [None, 5, None]) for name in ("tokens", "out"))
    layer, stored = helper.make_node("MatMul", ["tokens", "w"], ["out"]), onnx.numpy_helper.from_array(weight, "w")
    graph = helper.make_graph([layer], "layer", [taken], [given], [stored], value_info=[taken])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    session = onnxruntime.InferenceSession(int8.quantised(model, products=True).SerializeToString())
    alone, together = (session.run(None, {"tokens": batch})[0][0] for batch in (tokens[:1], tokens))
    np.testing.assert_array_equal(alone, together)
    np.testing.assert_allclose(alone, tokens[0] @ weight, atol=0.5)


def test_weights_too_large_for_one_file_go_beside_it(mixed_model, traced_once, tmp_path, monkeypatch):
    monkeypatch.setattr(to_onnx, "MOST_WEIGHT_BYTES", 1000)
    for _ in range(2):
        path = regraft.export(mixed_model, tmp_path / "big[1].onnx", portable=True, overwrite=True)
    (weights,) = tmp_path.glob("*.data")
    assert weights.stat().st_size > path.stat().st_size
    image = np.full((1, 64, 64, 3), 51, np.uint8)
    (theirs,) = onnxruntime.InferenceSession(path).run(["probabilities"], {"images": np.full((1, 3, 64, 64), 0.2, "f")})
    np.testing.assert_allclose(theirs, mixed_model.probabilities(image), atol=1e-3)


def test_a_plain_file_takes_the_place_of_a_portable_one_and_its_description(
    mixed_model, traced_once, tmp_path, monkeypatch
):
    monkeypatch.setattr(to_onnx, "flexible_graph", to_onnx.portable_graph)
    path, description = regraft.export(mixed_model, tmp_path / "m.onnx", portable=True), tmp_path / "m.onnx.json"
    regraft.export(mixed_model, path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    description.write_text('{"format": 1, "mine": true}')
    regraft.export(mixed_model, path, overwrite=True)
    assert json.loads(description.read_text())["mine"]


@pytest.mark.parametrize("name", ["m.tflite", "m.mlpackage", "m.pt", "m.engine"])
def test_another_file_type_is_refused_and_a_slash_asks_for_a_folder(model_folder, tmp_path, name):
    with pytest.raises(RegraftError, match=r"ends in \.onnx.*Android and iOS"):
        regraft.export(model_folder, tmp_path / name)
    assert not list(tmp_path.iterdir())
    assert (regraft.export(model_folder, f"{tmp_path / name}/") / "config.json").is_file()


def test_flags_that_do_not_go_together_are_refused(model_folder, tmp_path):
    with pytest.raises(RegraftError, match="--int8 needs images"):
        regraft.export(model_folder, tmp_path / "model.onnx", int8=True)
    with pytest.raises(RegraftError, match=r"ends in \.onnx"):
        regraft.export(model_folder, tmp_path / "timm", portable=True)


def test_a_file_that_answers_otherwise_is_not_written(mixed_model, traced_once, tmp_path):
    other = deepcopy(mixed_model)
    other.network.head.classifier.weight.neg_()
    with pytest.raises(RegraftError, match="was not written, as its answers differ"):
        regraft.export(other, tmp_path / "model.onnx", portable=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoder", ["resnet10-narrow", "test_vit", "test_convnext"])
def test_timm_loads_an_exported_encoder(tmp_path, encoder):
    folder = regraft.pretrain(
        *striped_set(2), out=tmp_path / "own", epochs=1, projector="none", **TINY | {"encoder": encoder}
    )
    theirs = timm.create_model(f"local-dir:{regraft.export(folder, tmp_path / 'timm')}", pretrained=True).eval()
    transform, image = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs)), striped_set(1)[0][0]
    ours = opened(folder).eval()(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)
    torch.testing.assert_close(theirs(transform(Image.fromarray(image))[None]), ours, atol=1e-4, rtol=1e-4)
    with pytest.raises(RegraftError, match="not an empty folder"):
        regraft.export(folder, folder, overwrite=True)


def test_features_in_a_pipeline(model_folder, photos, tmp_path):
    features = regraft.Features(str(model_folder), ["layer1", "pooled"])
    assert (
        cross_val_score(make_pipeline(features, StandardScaler(), LogisticRegression()), *striped_set(9), cv=3).min()
        > 0.8
    )
    files = sorted(photos.glob("test/*/*"))
    assert (
        features.fit_transform(np.array(files, str)).shape == (18, len(features.get_feature_names_out())) == (18, 288)
    )
    with pytest.raises(RegraftError, match=r"gone\.png \(the file is missing"):
        features.transform([*files, tmp_path / "gone.png"])
