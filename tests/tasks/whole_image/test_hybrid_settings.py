"""What regraft adds to the hybrid paper's heads can be turned off, and watching a run does not change it."""

import json
import tomllib

import pytest
import torch
from helpers import TINY, striped_set
from timm.layers import DropPath

import regraft
from regraft.core.recipes import shipped_recipes

HYBRID = TINY | {"head": "cct-2/3x1", "cut": "layer2", "epochs": 2, "cached_views": 1}


@pytest.mark.parametrize(
    ("recipe", "drop_path", "is_standardised"), [(None, 0.1, True), ("hybrid-cct", 0, False)], ids=["default", "paper"]
)
def test_stochastic_depth_and_the_standardised_input_are_settings(recipe, drop_path, is_standardised):
    head = regraft.fit(*striped_set(2), recipe=recipe, **HYBRID).network.head
    rates = [module.drop_prob for module in head.modules() if isinstance(module, DropPath)]
    assert rates == pytest.approx([0, drop_path])
    maps = torch.rand(2, 64, 8, 8)
    assert torch.equal(head.standardise(maps), maps) != is_standardised


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_dropped_tokens_change_the_training_but_a_saved_model_reads_them_all(precision, tmp_path, without_charts):
    (images, labels), settings = striped_set(2), HYBRID | {"precision": precision}
    whole = regraft.fit(images, labels, **settings)
    dropped = regraft.fit(images, labels, out=tmp_path, drop_tokens=0.8, **settings)
    assert not torch.equal(dropped.network.head.positions, whole.network.head.positions)
    maps = torch.rand(2, 64, 8, 8)
    torch.testing.assert_close(regraft.load(tmp_path).network.head(maps), dropped.network.head(maps))


@pytest.mark.parametrize("name", ["hybrid-vit", "hybrid-cvt", "hybrid-cct", "pixels-vit"])
def test_the_papers_recipes_add_nothing(name):
    recipe = tomllib.loads(shipped_recipes()[name].read_text())
    assert (recipe["drop_path"], recipe["standardise"]) == (0, False)


@pytest.mark.parametrize("head", ["cct-2/3x1", "finetune"])
def test_the_scores_of_each_epoch_steer_nothing(head, tmp_path, without_charts):
    settings = HYBRID | {"head": head, "drop_path": 0.5, "holdout": 0.4}
    plain = regraft.fit(*striped_set(5), **settings)
    watched = regraft.fit(*striped_set(5), out=tmp_path, score_each_epoch=True, **settings)
    torch.testing.assert_close(watched.network.state_dict(), plain.network.state_dict(), rtol=0, atol=0)
    first, last = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert last["held_out_accuracy"] == plain.validation.accuracy
    assert last["training_loss"] != first["training_loss"]
