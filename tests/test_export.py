import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from helpers import TINY, measured_set, opened, striped_set, tagged_set
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import regraft
import regraft.nn
from regraft import RegraftError
from regraft.exporting import to_onnx
from regraft.search import loop
from regraft.search.proposals import pooling


def everything_kept(monkeypatch):
    def forced(propose):
        return lambda context, best: propose(context, best)._replace(least_gain=None)

    monkeypatch.setattr(
        loop, "TIMED", [forced(pooling.propose_cells), forced(lambda *both: pooling.propose_view("zoomed", *both))]
    )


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


def test_a_file_that_answers_otherwise_is_not_written(tmp_path, monkeypatch):
    model = regraft.fit(*striped_set(8), cut="pixels", size=16)
    monkeypatch.setattr(to_onnx, "as_images", lambda pixels: pixels.permute(0, 3, 2, 1) / 255)
    with pytest.raises(RegraftError, match="was not written"):
        regraft.export(model, tmp_path / "model.onnx")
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
