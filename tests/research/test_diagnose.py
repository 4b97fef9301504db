import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from helpers import SMALL_PROJECTOR, TINY, striped_set
from typer.testing import CliRunner

import regraft
from regraft import RegraftError
from regraft.cli import app
from regraft.core.settings import EncoderSettings
from regraft.networks.encoders.opening import open_encoder
from regraft.research.diagnosis.channels import exciting_images
from regraft.research.diagnosis.profile import threshold

STAGES = ["stem", "layer1", "layer2", "layer3", "layer4", "pooled"]
SEEN = list(zip(*striped_set(8, seed=3), strict=True))


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """A run with snapshots, and a checkpoint whose stages above layer1 have been wiped."""
    folder = tmp_path_factory.mktemp("encoders")
    run = regraft.pretrain(SEEN, out=folder / "run", epochs=3, batch_size=12, **TINY, **SMALL_PROJECTOR)
    weights = open_encoder(EncoderSettings(**TINY | {"stem_stride": 1})).net.state_dict()
    torch.save({key: value * (key < "layer2") for key, value in weights.items()}, folder / "wiped.pth")
    return str(run), f"resnet10-narrow={folder / 'wiped.pth'}"


def test_stages_that_lost_the_image_rank_last_and_the_command_runs(encoders, photos, tmp_path):
    diagnosis = regraft.diagnose(encoders[1], photos / "train")
    assert {each.stage for each in diagnosis.ranking[:2]} == {"stem", "layer1"}
    assert diagnosis.ranking[0].accuracy > 0.9 > 0.5 > diagnosis.ranking[2].accuracy
    assert diagnosis.ranking[0].logme > diagnosis.ranking[2].logme
    result = CliRunner().invoke(app, [*shlex.split(diagnosis.command)[1:], "--out", str(tmp_path), "--json"])
    fitted = json.loads(result.stdout)
    assert (fitted["cut"], fitted["validation"]["accuracy"]) == (
        diagnosis.ranking[0].stage,
        diagnosis.ranking[0].accuracy,
    )


def test_a_run_is_measured_over_its_snapshots(encoders, photos, tmp_path):
    diagnosis = regraft.diagnose(encoders, photos, seen=SEEN, out=tmp_path, neighbours=2)
    run, foreign = diagnosis.encoders
    assert run.stages == STAGES
    assert [row["epoch"] for row in run.history] == [1, 2, 3]
    assert len({row["seen_discriminative_ratio"] for row in run.history}) == 3
    assert 1 / 3 <= run.measures["semantic_overlap"] <= 1
    assert run.measures["mixtureness_k"] == 2
    assert "semantic_overlap" not in foreign.measures
    assert "threshold" not in run.measures  # three snapshots are too few
    assert json.loads((tmp_path / "diagnosis.json").read_text())["command"] == diagnosis.command

    without_test = regraft.diagnose(encoders, photos / "train").ranking
    assert [(each.stage, each.error) for each in without_test] == [
        (each.stage, each.error) for each in diagnosis.ranking
    ]
    assert diagnosis.ranking[0].test_accuracy > 0.9


def test_an_unfinished_run_is_diagnosed_at_its_last_snapshot(encoders, photos, tmp_path):
    shutil.copytree(f"{encoders[0]}/snapshots", tmp_path / "snapshots")
    (result,) = regraft.diagnose(tmp_path, photos / "train").encoders
    assert result.encoder.endswith("epoch-0002")
    assert [row["epoch"] for row in result.history] == [1, 2]


def test_the_threshold_comes_from_a_supporting_history():
    history = [
        {"seen_discriminative_ratio": r, "psi": 0.2 + 0.2 / r, "semantic_overlap": 0.5} for r in (0.5, 1, 1.5, 2)
    ]
    assert threshold(history) == pytest.approx({"psi_limit": 0.2, "threshold": 2})


@pytest.mark.parametrize(("protocol", "stages"), [("linear", 1), ("stagewise", 6), ("twelve-domain", 1)])
def test_the_papers_protocols(encoders, photos, protocol, stages):
    ranking = regraft.diagnose(f"{encoders[0]}/snapshots/epoch-0002", photos, protocol=protocol).ranking
    assert len(ranking) == stages
    assert ranking[0].test_accuracy > 0.6
    assert ranking[0].setting.keys() == {"lr", "weight_decay", "batch_size"}


def test_a_channel_that_looks_for_red_is_drawn_red():
    encoder = open_encoder(EncoderSettings(**TINY))
    with torch.no_grad():
        encoder.net.conv1.weight[:2] = torch.tensor([[1.0, -1, -1], [-1, -1, 1]])[..., None, None]
    red, blue = exciting_images(encoder, "stem", [0, 1], torch.device("cpu"), steps=60).mean(axis=(1, 2))
    assert (red.argmax(), blue.argmax()) == (0, 2)
    assert min(np.ptp(red), np.ptp(blue)) > 30
    assert isinstance(encoder.net.act1, torch.nn.ReLU)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"channels": "layer4"}, "as in layer4:0"),
        ({"channels": "layer4:256"}, "channels 0 to 255"),
        ({"channels": "block3:1"}, "no stage 'block3'"),
        ({"protocol": "liner"}, "Did you mean 'linear'"),
    ],
)
def test_faulty_settings(encoders, photos, tmp_path, settings, message):
    with pytest.raises(RegraftError, match=message):
        regraft.diagnose(encoders[0], photos, out=tmp_path, **settings)
