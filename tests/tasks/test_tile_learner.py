"""The encoder that a time limit buys for masks and boxes."""

import shutil
from dataclasses import replace

import pytest
from helpers import write_painted, write_scenes
from safetensors.torch import load_file

import regraft
from regraft import RegraftError
from regraft.core.progress import collected_warnings
from regraft.core.settings import EncoderSettings
from regraft.features.extraction import FeatureExtractor
from regraft.networks.encoders import opening

pytestmark = pytest.mark.usefixtures("without_charts")
SMALL, BASE = "facebook/dinov2-small", "facebook/dinov2-base"


@pytest.fixture
def machine(monkeypatch, model_folder):
    """Its hub holds two tiny encoders under the real ones' names, and its pace is in seconds for a tile."""
    tiny = opening.open_encoder(EncoderSettings(encoder=str(model_folder)))
    state = {"hub": {SMALL: 1, BASE: 2}, "pace": 0.01}

    def spec_of(name):
        if name not in state["hub"]:
            raise RegraftError("It is offline.")
        return replace(tiny.spec, origin=name)

    def weights_of(spec):
        return {key: state["hub"][spec.origin] * tensor for key, tensor in tiny.net.state_dict().items()}

    monkeypatch.setattr(opening, "published_spec", spec_of)
    monkeypatch.setattr(opening, "published_weights", weights_of)
    monkeypatch.setattr(FeatureExtractor, "seconds_per_image", lambda *_: state["pace"])
    return state


def encoder_of(data, **settings):
    model = regraft.fit(data, **{"size": 64, "cached_views": 10, "epochs": 1, "time": "10m"} | settings)
    return model.network.branch.branch.encoder.spec.origin


@pytest.mark.parametrize("write", [write_painted, write_scenes])
def test_time_buys_the_larger_encoder_where_it_fits_and_a_resumed_run_keeps_its_own(machine, tmp_path, write):
    write(data := tmp_path / "data", 3)
    for name, pace, other_pace in [(BASE, 0.01, 12), (SMALL, 12, 0.01)]:  # 10 views at 3.2 × 12 s are over 60% of it
        machine["pace"] = pace
        assert encoder_of(data, out=tmp_path / "run") == name
        stored = load_file(tmp_path / "run" / "model.safetensors")["branch.branch.encoder.net.conv1.weight"]
        assert stored.itemsize == {BASE: 2, SMALL: 4}[name]  # only the larger encoder is rounded to float16
        assert regraft.load(tmp_path / "run").network.branch.branch.encoder.net.conv1.weight.equal(stored.float())
        (tmp_path / "run" / "report.html").unlink()
        machine["pace"] = other_pace
        assert encoder_of(data, out=tmp_path / "run", resume=True) == name
        shutil.rmtree(tmp_path / "run")


def test_the_encoder_stays_if_it_is_named_or_there_is_no_limit_or_no_download(machine, tmp_path):
    write_painted(data := tmp_path / "data", 3)
    assert encoder_of(data, encoder=SMALL) == SMALL
    assert encoder_of(data, time=None) == SMALL
    del machine["hub"][BASE]
    with collected_warnings() as warnings:
        assert encoder_of(data) == SMALL
    assert "The fit goes on without the larger network that there is time for. It is offline." in warnings
