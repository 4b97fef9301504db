import csv
import json
import re
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_weights, downloaded, opened, save, striped_set, weights_of, write_classes
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from tokenizers import Tokenizer

import regraft
from regraft import RegraftError
from regraft.core.budget import Budget, seconds_in
from regraft.core.settings import EncoderSettings
from regraft.data.folds import Folds
from regraft.data.image_set import ImageSet
from regraft.features.branch import Branch
from regraft.features.coverage import representatives
from regraft.features.extraction import FeatureExtractor
from regraft.features.ridge import GroupedRidgeCV
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.encoders.lora import lora
from regraft.networks.encoders.published import SIGLIP, published_file
from regraft.networks.encoders.text_tower import caption_embeddings
from regraft.networks.heads import PlainHead
from regraft.tasks.whole_image import learner
from regraft.tasks.whole_image.classification import Classification
from regraft.tasks.whole_image.learners.ridge import NamePrior, candidate_of
from regraft.tasks.whole_image.pseudo_labels import balanced_pseudo_labels
from regraft.tasks.whole_image.saliency import saliency_maps
from regraft.tasks.whole_image.search import loop
from regraft.tasks.whole_image.search.proposal import Proposal
from regraft.tasks.whole_image.search.proposals import (
    adaptation,
    encoders,
    names,
    other_heads,
    pooling,
    pruning,
    self_training,
)

pytestmark = pytest.mark.usefixtures("without_charts")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def forced(propose):
    """The proposal is kept whatever it scores."""
    return lambda context, best: propose(context, best)._replace(least_gain=None)


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("10M", 600), (" 1h 30 min ", 5400), (".5hours", 1800), (2.5, 2.5)]
)
def test_lengths_of_time(text, seconds):
    assert seconds_in(text) == seconds


@pytest.mark.parametrize(
    "text", ["10", "0s", "-1m", "soon", "1m30", "5ms", True, float("inf"), "9" * 10_000 + "s"], ids=lambda t: str(t)[:9]
)
def test_unclear_lengths_of_time(text):
    with pytest.raises(RegraftError, match="with its unit"):
        regraft.fit("anything", time=text)


def test_every_proposal_gives_a_model_that_predicts_what_was_validated(tmp_path, monkeypatch):
    def another(context, best):
        other = Branch(opened("resnet10-narrow", scratch=True, size=16, seed=5), context.branch.stages)
        return Proposal("another", 0, lambda each: names.with_branches(context, each, [*each.branches, other]))

    chosen = [
        pooling.propose_cells,
        another,
        lambda *both: pooling.propose_view("zoomed", *both),
        lambda *both: pooling.propose_view("turned", *both),
        lambda *both: pooling.propose_view("mirrored", *both),
    ]
    monkeypatch.setattr(loop, "TIMED", list(map(forced, chosen)))
    write_classes(tmp_path / "data" / "train", 6), write_classes(tmp_path / "data" / "val", 4, seed=1)
    model = regraft.fit(tmp_path / "data", out=tmp_path / "model", time="1h", **TINY)
    branches = config_of(tmp_path / "model")["branches"]
    assert [each["encoder"]["size"] for each in branches] == [32, 16]
    assert "layer1:3x3" in branches[0]["stages"]
    assert {view for each in branches for view in each["views"]} == {"plain", "zoomed", "turned", "mirrored"}
    assert regraft.evaluate(tmp_path / "model", tmp_path / "data" / "val").loss == pytest.approx(
        model.validation.loss, abs=2e-3
    )
    assert "each image, zoomed" in (tmp_path / "model" / "report.html").read_text()


@pytest.mark.parametrize("is_faultless", [True, False])
def test_predictions_are_not_made_slower_where_no_held_out_image_is_wrong(tmp_path, is_faultless):
    labels = np.arange(20) % 2
    images = np.random.default_rng(0).integers(0, 20, (20, 32, 32, 3), np.uint8)
    images[labels == 1] += 200
    labels[0] += not is_faultless
    model = regraft.fit(images, labels, out=tmp_path, time="1h", **TINY)
    assert (model.validation.accuracy == 1) == is_faultless
    assert ("second look at each image" in (tmp_path / "report.html").read_text()) != is_faultless


@pytest.mark.parametrize("more", [0, 20], ids=["alone", "with unlabelled images"])
def test_the_stated_accuracy_owes_nothing_to_what_the_search_chose(tmp_path, monkeypatch, more):
    """The labels are random, and the one proposal learns by heart all those that it is shown."""

    def by_heart(context, best):
        def run(candidate):
            features = context.features(candidate.branches)
            prior = NamePrior(0, candidate.probe.fit_head(features, penalties=[1e-4])[0])
            probe = replace(candidate.probe, offsets=prior(features)[candidate.probe.rows])
            out_of_fold = probe.fit_head(features, penalties=[0.1])[1].out_of_fold
            return replace(candidate, name_prior=prior, probe=probe, out_of_fold=out_of_fold)

        return Proposal("learning by heart", 0, run)

    monkeypatch.setattr(loop, "TIMED", [by_heart, self_training.propose])
    images = np.random.default_rng(0).integers(0, 256, (60 + more, 8, 8, 3), np.uint8)
    arguments = {"cut": "pixels", "size": 8, "time": "1h", "unlabelled": images[60:] if more else None}
    model = regraft.fit(images[:60], np.arange(60) % 3, out=tmp_path, **arguments)
    assert re.search(r"Learning by heart.*?kept.*?100.0%", (tmp_path / "report.html").read_text(), re.DOTALL)
    assert model.validation.interval[0] < 1 / 3 < model.validation.interval[1]
    assert model.validation.loss > 1  # nor is it sure of itself: guessing gives log 3


@pytest.mark.parametrize(("size", "is_kept"), [(32, True), (8, False)])
def test_a_network_stays_only_if_it_sees_more(tmp_path, monkeypatch, size, is_kept):
    """At 8 px the stripes are blurred, so such a network has nothing to add to the other."""

    def another(context, best):
        other = EncoderSettings(encoder="resnet10-slim", scratch=True, size=size)
        return Proposal("another", 0, encoders.adding(context, best, other))

    monkeypatch.setattr(loop, "TIMED", [another])
    regraft.fit(*striped_set(8), out=tmp_path, time="1h", **TINY | {"size": 40 - size})
    (branch,) = config_of(tmp_path)["branches"]
    assert branch["encoder"]["size"] == 32
    assert (branch["encoder"]["architecture"] == "resnet10-slim") == is_kept
    assert "more time is unlikely to help" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("seconds", "size"), [(2000, 64), (300, 32)])
def test_a_network_is_tried_on_smaller_images_where_time_is_short(photos, tmp_path, monkeypatch, seconds, size):
    """The default network's weights are also stored in 16 bits, and the loaded model is the one that was scored."""
    monkeypatch.setattr(FeatureExtractor, "seconds_per_image", lambda *_: 1.0)
    for module in (learner, encoders):
        monkeypatch.setattr(
            module, "open_encoder", lambda own, *_: opened("resnet10-slim", scratch=True, size=own.size or 32)
        )
    monkeypatch.setattr(loop, "TIMED", [partial(encoders.propose, "other", sizes=(64, 32), cost=2, width=1)])
    model = regraft.fit(photos, out=tmp_path, time=seconds)
    assert re.search(rf"The network other at {size} px</td><[^>]*>kept", (tmp_path / "report.html").read_text())
    assert weights_of(tmp_path)["branches.0.encoder.net.conv1.weight"].dtype == torch.float16
    torch.testing.assert_close(regraft.load(tmp_path).network.state_dict(), model.network.state_dict(), rtol=0, atol=0)


def test_cells_are_kept_where_position_matters_and_a_mirror_that_changes_the_label_is_not(tmp_path):
    random = np.random.default_rng(0)
    images = random.integers(0, 120, (40, 64, 64), np.uint8)
    for row, (y, x) in enumerate(random.integers(16, 22, (40, 2))):
        left = x if row % 2 else 56 - x
        images[row, y : y + 8, left : left + 8] = 255
    arguments = images, np.arange(40) % 2
    tiny = TINY | {"size": 64, "cut": "layer1"}
    model = regraft.fit(*arguments, out=tmp_path, time="1h", **tiny)
    (branch,) = config_of(tmp_path)["branches"]
    assert model.validation.accuracy > 0.95 > regraft.fit(*arguments, **tiny).validation.accuracy
    assert "stem:3x3" in branch["stages"]
    assert "mirrored" not in branch["views"]


def test_ctrl_c_a_failure_and_a_lack_of_time_all_leave_the_best_so_far(
    photos, model_folder, tmp_path, monkeypatch, caplog
):
    def raising(error, seconds=0):
        def run(candidate):
            raise error

        return lambda context, best: Proposal(type(error).__name__, seconds, run)

    proposals = [
        raising(AssertionError(), 7200),
        raising(RegraftError("Offline.")),
        raising(KeyboardInterrupt()),
        raising(AssertionError()),
    ]
    monkeypatch.setattr(loop, "TIMED", proposals)
    regraft.fit(photos / "train", out=tmp_path / "stopped", time="1h", **TINY)
    stopped, quick = weights_of(tmp_path / "stopped"), weights_of(model_folder)
    del stopped["logit_factor"], quick["logit_factor"]  # the search calibrates on nested scores
    torch.testing.assert_close(stopped, quick, rtol=0, atol=1e-4)
    assert "no time: it needs about 7200 s" in (tmp_path / "stopped" / "report.html").read_text()
    assert "goes on without RegraftError. Offline." in caplog.text
    assert "best so far" in caplog.text


def test_a_search_that_lacks_time_says_how_much_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "TIMED", [lambda context, best: Proposal("a long step", 7200, lambda each: each)])
    regraft.fit(*striped_set(3), out=tmp_path, time="1h", cut="pixels", size=8)
    minutes = re.search(r"--time (\d+)m, the search could also try a long step", (tmp_path / "report.html").read_text())
    assert 120 < int(minutes[1]) < 140


def test_more_labels_than_the_time_allows_are_sampled(monkeypatch, caplog):
    monkeypatch.setattr(FeatureExtractor, "seconds_per_image", lambda *_: 10.0)
    model = regraft.fit(*striped_set(40), time=1000, **TINY)
    assert 15 <= model.validation.images <= 58
    assert "of the 120 labelled images" in caplog.text


def test_training_shrinks_to_its_budget_and_its_rate_still_decays(photos, tmp_path, monkeypatch):
    clock = iter(time.monotonic() + np.arange(1e6) / 10)
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    monkeypatch.setattr(FeatureExtractor, "seconds_per_image", lambda *_: 1e-6)
    arguments = {
        "out": tmp_path,
        "head": "finetune",
        "cut": "layer3",
        "epochs": 1000,
        "time": 60,
        "resume": True,
        **TINY,
    }
    budget = Budget(time.monotonic() + 60)
    regraft.fit(photos / "train", **arguments)
    assert -6 < budget.left < 10
    rows = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert json.loads(rows[-1])["lr"] < 2e-5 < json.loads(rows[2])["lr"]
    regraft.fit(photos / "train", **arguments)
    assert (tmp_path / "metrics.jsonl").read_text().splitlines() == rows


def test_a_low_rank_change_trains_alone_and_is_merged():
    encoder, images = opened("test_vit", scratch=True, size=32).eval(), torch.rand(2, 3, 32, 32)
    before = {key: value.clone() for key, value in encoder.state_dict().items()}
    with lora(encoder):
        for parameter in filter(lambda each: each.requires_grad, encoder.parameters()):
            torch.nn.init.normal_(parameter, std=0.1)
        expected = encoder(images)
    torch.testing.assert_close(encoder(images), expected)
    for key, value in encoder.state_dict().items():
        assert torch.equal(value, before[key]) != key.endswith("qkv.weight")
        assert value.ndim != 2 or torch.linalg.matrix_rank(value - before[key], atol=1e-4) <= 8


@pytest.mark.parametrize("least_gain", [-10, 1])
def test_adaptation_is_judged_on_images_that_it_has_not_learnt(tmp_path, monkeypatch, least_gain):
    """The labels are random, so all that it can do is to learn them by heart."""
    encoder = regraft.pretrain(
        *striped_set(2), out=tmp_path / "vit", encoder="test_vit", scratch=True, size=32, epochs=1, lr=0
    )
    monkeypatch.setattr(loop, "TIMED", [partial(adaptation.propose, least_gain=least_gain)])
    monkeypatch.setattr(adaptation, "THOROUGH", adaptation.Plan(0.75, 30))
    images, labels = np.random.default_rng(0).integers(0, 256, (64, 4, 4, 3), np.uint8), np.arange(64) % 2
    model = regraft.fit(images, labels, out=tmp_path / "model", encoder=encoder, time="1h")
    assert (">kept<" if least_gain < 0 else "did not help") in (tmp_path / "model" / "report.html").read_text()
    assert len(config_of(tmp_path / "model")["branches"]) == (2 if least_gain < 0 else 1)
    assert model.validation.accuracy < 0.7 < regraft.evaluate(tmp_path / "model", images, labels).accuracy


def test_blocks_that_only_add_noise_are_cut_off_and_not_stored(photos, tmp_path, monkeypatch):
    features = Encoder.features

    def with_noise_after_block_3(encoder, images, stages, pooling):
        found = zip(stages, features(encoder, images, stages, pooling), strict=True)
        return [
            own if stage.startswith(("block2", "block3")) else torch.randn(len(own), 1) + 0 * own
            for stage, own in found
        ]

    monkeypatch.setattr(Encoder, "features", with_noise_after_block_3)
    monkeypatch.setattr(loop, "TIMED", [pruning.propose_cut])
    settings = TINY | {"encoder": "test_vit", "size": 64, "seed": 7}  # six blocks
    model = regraft.fit(photos / "train", out=tmp_path / "cut", time="1h", **settings)
    monkeypatch.undo()
    assert model.cut in ("block2", "block3")
    stored = {name.split("blocks.")[1][0] for name in weights_of(tmp_path / "cut") if "blocks." in name}
    assert stored == set("012"[: int(model.cut[-1])])
    images, (branch,) = torch.rand(2, 3, 64, 64), regraft.load(tmp_path / "cut").network.branches
    whole = opened("test_vit", scratch=True, size=64, seed=7).eval()
    torch.testing.assert_close(branch.eval()(images), whole.features(images, branch.stages, "mean"))
    assert regraft.update(tmp_path / "cut", photos / "test", device="cpu").validation.images == 54


def test_a_branch_that_adds_nothing_is_dropped(photos, tmp_path, monkeypatch):
    def twin(context, best):
        branches = [*best.branches, Branch(opened("resnet10-narrow", scratch=True, size=32), context.branch.stages)]
        return Proposal("a twin", 0, lambda each: candidate_of(context, each.probe, branches), None)

    monkeypatch.setattr(loop, "TIMED", [twin, pruning.propose])
    regraft.fit(photos / "train", out=tmp_path, time="1h", **TINY)
    assert len(config_of(tmp_path)["branches"]) == 1
    assert (tmp_path / "report.html").read_text().count(">kept<") == 2


@pytest.mark.parametrize("names_help", [True, False])
def test_names_are_a_prior_only_where_held_out_images_show_that_they_help(tmp_path, monkeypatch, names_help):
    """The captions stand where each class's images lie, or where another's do."""
    known = regraft.Features(pretrained := tmp_path / "encoder", stages=["pooled"])
    regraft.pretrain(*striped_set(2), out=pretrained, epochs=1, lr=0, **TINY | {"size": 8, "stem_stride": 1})
    images, labels = noisy_patterns(200, 4)
    features = torch.from_numpy(known.fit_transform(images))
    centres = torch.stack([features[labels == label].mean(dim=0) for label in range(4)]) - features.mean(dim=0)
    captions = torch.linalg.solve(features.T.cov() + 0.1 * features.var(dim=0).mean() * torch.eye(256), centres.T).T
    monkeypatch.setattr(names, "caption_embeddings", lambda texts: captions.roll(0 if names_help else 1, dims=0))
    monkeypatch.setattr(names, "SIGLIP", str(pretrained))
    again = forced(partial(pooling.propose_view, "plain"))  # a later change of the branches keeps the names
    monkeypatch.setattr(loop, "TIMED", [names.propose, again, self_training.propose])
    train, test = noisy_patterns(5, 1), noisy_patterns(60, 2)
    arguments = {"encoder": pretrained, "unlabelled": noisy_patterns(20, 3)[0]}
    plain, searched = regraft.fit(*train, **arguments), regraft.fit(*train, time="1h", **arguments)
    gain = regraft.evaluate(searched, *test).accuracy - regraft.evaluate(plain, *test).accuracy
    assert gain > 0.05 if names_help else gain == pytest.approx(0, abs=0.01)


def test_a_ridge_with_a_prior_equals_refitting_without_each_fold():
    features, targets, offsets = torch.randn(12, 5), torch.randn(12, 2), torch.randn(12, 2)
    fit = GroupedRidgeCV(targets, np.arange(12) // 3, offsets=offsets).fit(features, [0.3])
    rest = Ridge(0.3).fit(features[3:], (targets - offsets)[3:]).predict(features[:3])
    np.testing.assert_allclose(fit.out_of_fold[:3], rest + offsets[:3].numpy(), atol=1e-4)


@pytest.mark.hub
def test_siglip_and_its_text_tower_agree_with_transformers():
    from transformers import SiglipModel

    encoder, image = downloaded(SIGLIP), torch.rand(1, 3, 224, 224)
    reference, tokens = SiglipModel.from_pretrained(SIGLIP), torch.ones(1, 64, dtype=torch.long)
    ids = Tokenizer.from_file(published_file(SIGLIP, "tokenizer.json")).encode("a photo of tulips").ids
    tokens[0, : len(ids)] = torch.tensor(ids)
    with torch.no_grad():
        theirs = reference(tokens, 2 * image - 1)
        ours = torch.nn.functional.normalize(encoder(image))
    torch.testing.assert_close(ours, theirs.image_embeds, atol=1e-4, rtol=0)
    torch.testing.assert_close(caption_embeddings(["a photo of tulips"]), theirs.text_embeds, atol=1e-4, rtol=0)


@pytest.mark.parametrize("wins", [True, False])
def test_with_many_labels_fine_tuning_is_tried_and_replaces_the_head_if_it_wins(photos, tmp_path, monkeypatch, wins):
    monkeypatch.setattr(loop, "TIMED", [other_heads.propose_fine_tuning])
    monkeypatch.setattr(other_heads, "LABELS_TO_FINE_TUNE", 36)
    monkeypatch.setattr(other_heads, "is_clearly_higher", lambda *_: wins)
    monkeypatch.setitem(other_heads.finetune.DEFAULTS, "epochs", 2)
    model = regraft.fit(photos, out=tmp_path / "searched", time="1h", **TINY)
    assert model.head == ("finetune" if wins else "joined")
    assert "later layers on your images" in (tmp_path / "searched" / "report.html").read_text()
    assert regraft.evaluate(tmp_path / "searched", photos) == model.test
    assert wins or model.test.per_class == regraft.fit(photos, **TINY).test.per_class


def test_images_that_fit_has_read_are_not_extracted_again(photos, tmp_path, monkeypatch):
    regraft.fit(photos / "train", unlabelled=photos / "test", out=tmp_path, **TINY)
    monkeypatch.setattr(Branch, "forward", None)
    assert len(regraft.predict(tmp_path, photos)) == 54
    assert len(regraft.suggest(photos / "test", 3, model=tmp_path)) == 3


def noisy_patterns(each, seed):
    labels, patterns = np.repeat(np.arange(4), each), np.random.default_rng(0).normal(0, 1, (4, 8, 8))
    images = 128 + 10 * patterns[labels] + np.random.default_rng(seed).normal(0, 25, (len(labels), 8, 8))
    return images.clip(0, 255).astype(np.uint8), labels


def test_unlabelled_images_raise_the_accuracy():
    train, test, pixels = noisy_patterns(4, 1), noisy_patterns(100, 2), {"cut": "pixels", "size": 8}
    plain, taught = regraft.fit(*train, **pixels), regraft.fit(*train, unlabelled=noisy_patterns(100, 3)[0], **pixels)
    assert regraft.evaluate(taught, *test).accuracy > regraft.evaluate(plain, *test).accuracy + 0.03


def test_pseudo_labels_do_not_carry_a_held_out_label_into_its_own_score():
    """Each labelled image has near neighbours among the unlabelled ones, and its label is random."""
    random, stated = np.random.default_rng(0), []
    for _ in range(3):
        centres = random.normal(128, 30, (40, 8, 8))
        labelled, unlabelled = (
            (np.repeat(centres, each, axis=0) + random.normal(0, 25, (40 * each, 8, 8))).clip(0, 255).astype(np.uint8)
            for each in (1, 8)
        )
        model = regraft.fit(labelled, np.arange(40) % 2, unlabelled=unlabelled, cut="pixels", size=8)
        stated.append(model.validation.accuracy)
    assert np.mean(stated) < 0.65


def test_labelled_and_test_images_among_the_unlabelled_are_not_learnt_from(photos, model_folder, tmp_path, caplog):
    regraft.fit(photos, unlabelled=photos, out=tmp_path, **TINY)
    assert_same_weights(tmp_path, model_folder)
    assert "nothing more to learn from" in caplog.text


@pytest.mark.parametrize(("counts", "bias", "least_right"), [((100, 100, 100), 1.5, 0.9), ((250, 25, 25), 0, 0.85)])
def test_guesses_lose_the_heads_bias_but_keep_a_true_skew(counts, bias, least_right):
    labels = torch.repeat_interleave(torch.tensor(counts))
    logits = 3 * (3 * torch.eye(3)[labels] + torch.randn(300, 3) + torch.tensor([bias, 0, 0]))
    assert (balanced_pseudo_labels(logits, torch.ones(3) / 3).argmax(dim=1) == labels).float().mean() > least_right


def test_a_rare_class_weighs_more():
    images = ImageSet.of("here", range(5), "aaaab")
    torch.testing.assert_close(Classification(images.classes).label_weights(images), torch.tensor([5 / 6, 5 / 3]))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=2, max_size=40))
def test_holding_out_never_splits_a_group_nor_empties_a_class(pairs):
    labels, groups = np.array(pairs).T
    folds, (kept, held) = Folds(labels, groups).ids, Folds(labels, groups).split(0.3, 0)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    assert not set(groups[kept]) & set(groups[held])
    assert set(labels[kept]) == set(labels)


def patients(folder, spread):
    """Each has a look of its own and a label that says nothing of it."""
    random, lines = np.random.default_rng(0), ["file,diagnosis,Patient"]
    for patient, look in enumerate(random.normal(128, 30, (24, 8, 8))):
        for number in range(3):
            save(folder / f"{patient}-{number}.png", (look + random.normal(0, spread, (8, 8))).clip(0, 255).astype("B"))
            lines.append(f"{patient}-{number}.png,{patient % 2},p{patient}")
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder / "labels.csv"


def test_a_patients_images_are_held_out_together(tmp_path):
    table, pixels = patients(tmp_path, spread=30), {"cut": "pixels", "size": 8}
    assert regraft.fit(table, label_column="diagnosis", **pixels).validation.accuracy > 0.75
    assert regraft.fit(table, group_column="patient", **pixels).validation.accuracy < 0.65
    with pytest.raises(RegraftError, match="Did you mean 'Patient'"):
        regraft.fit(table, group_column="Patiend", **pixels)
    with pytest.raises(RegraftError, match="a column of a label table"):
        regraft.fit(*striped_set(2), group_column="patient", **pixels)


def test_near_duplicates_are_held_out_together_unasked(tmp_path):
    model = regraft.fit(
        patients(tmp_path, spread=3), label_column="diagnosis", cut="pixels", size=8, out=tmp_path / "model"
    )
    assert model.validation.accuracy < 0.65
    assert "24 sets of training images" in (tmp_path / "model" / "report.html").read_text()


def test_swapped_labels_are_named(tmp_path):
    data = write_classes(tmp_path / "data", 12)
    moved = [
        (data / "down" / "30.png").rename(data / "across" / "30.png"),
        (data / "checks" / "13.png").rename(data / "down" / "13.png"),
    ]
    regraft.fit(data, out=tmp_path / "model", **TINY)
    rows = list(csv.DictReader((tmp_path / "model" / "doubts.csv").open()))
    assert {(row["file"], row["looks_like"]) for row in rows[:2]} == {
        (str(moved[0]), "down"),
        (str(moved[1]), "checks"),
    }
    assert len(rows) <= 7


def test_the_saliency_lies_on_what_decides():
    encoder, head, images = (
        opened("resnet10-narrow", scratch=True, size=32).eval(),
        PlainHead(32, 2),
        torch.full((1, 3, 32, 32), 0.45),
    )
    head.classifier.weight.data[1] = 1
    images[..., 20:28, 4:12] = 1
    answers, heat = saliency_maps([Branch(encoder, ["stem"])], head, images)
    assert answers == 1
    assert heat[0, 18:30, 2:14].sum() > 0.9 * heat.sum()


def test_picks_are_those_of_naive_facility_location():
    vectors = torch.randn(40, 6)
    directions = torch.nn.functional.normalize(
        (vectors - vectors.mean(0)) / (vectors.std(0, correction=0) + 0.01 * vectors.std(0, correction=0).mean()), dim=1
    )
    cosines, picks = directions[5:] @ directions.T, []
    for _ in range(8):
        picks.append(
            max(range(35), key=lambda row: cosines[:, [*range(5), *(5 + p for p in picks), 5 + row]].amax(dim=1).sum())
        )
    assert representatives(vectors[5:], 8, vectors[:5]) == picks


def test_suggest_skips_what_is_labelled_and_its_table_goes_to_fit(photos, model_folder, tmp_path, caplog):
    files = regraft.suggest(photos, 30, model=model_folder, out=tmp_path / "next.csv")
    assert 3 <= len(files) == len(set(files))
    assert not [file for file in files if "train" in file.split("/")[-3:]]
    assert "not labelled yet" in caplog.text
    assert (tmp_path / "next.html").read_text().count("<img") == len(files)
    rows = list(csv.reader((tmp_path / "next.csv").open()))
    assert [row[:2] for row in rows] == [["file", "label"], *([file, ""] for file in files)]
    (tmp_path / "next.csv").write_text("file,label\n" + "".join(f"{file},{file.split('/')[-2]}\n" for file in files))
    assert len(regraft.fit(photos / "test", tmp_path / "next.csv", **TINY).classes) == 3
    for arguments, message in [({"count": 0}, "between 1 and"), ({"out": tmp_path / "next.csv"}, "already exists")]:
        with pytest.raises(RegraftError, match=message):
            regraft.suggest(photos, **arguments)
