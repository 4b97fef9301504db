"""The shipped studies do what the papers do, and each of their comparisons changes one thing."""

import csv
from collections import Counter
from dataclasses import asdict, replace
from functools import cache
from itertools import combinations, pairwise

import pytest
from helpers import ROOT

from regraft.networks.augment.presets import preset_named
from regraft.networks.encoders.encoder import Encoder, EncoderSpec
from regraft.networks.hybrid import TransformerHead
from regraft.research.pretraining import resolved_settings
from regraft.research.studies.config import read_study, scales_of, shipped_studies
from regraft.research.studies.table import FIGURES
from regraft.research.studies.tabulation import tabulate
from regraft.research.studies.trials import Trial
from regraft.tasks.whole_image.learners.table import learner_for

study = cache(read_study)
RECORDED = ROOT / "benchmarks" / "results" / "studies"

# An objective comes with the optimiser, the views and the hyperparameters of its own paper.
OPTIMISER = "optimiser lr lr_batch_size nesterov weight_decay decay_norms_and_biases warmup_epochs warmup_from"
RECIPE = "augment batch_size schedule temperature target_momentum projector_hidden projector_out"
QUEUE = "queue_size batch_norm_splits"
OBJECTIVE = {
    f"pretrain.{name}" for name in ("objective", "predictor_lr_factor", "refresh_batch_norm", *OPTIMISER.split())
}
OWN_RECIPE = {f"pretrain.{name}" for name in (*RECIPE.split(), *QUEUE.split())}
DATA_SET = {"source.data", "source.classes", "target.classes", "target.a_class"}
# Each head has its published cut and pretraining data, and `fit`'s defaults for its kind.
HEAD = {"fit.head", "fit.cut", "source.data", "fit.lr", "fit.warmup_epochs", "fit.clip_gradients"}
# The settings that make up the one thing that a column changes. Any other column is a setting, and changes only that.
ONE_THING = {
    "method": OBJECTIVE | OWN_RECIPE | {"pretrain.predictor"},
    "projector": {"pretrain.projector", "pretrain.predictor", "distill.projector"},  # BYOL has two MLPs or none
    "views": {"pretrain.augment"},
    "longer": {"longer", "pretrain.epochs"},
    "patch": {"patch", "fit.head"},
    "seed": {"seed", "pretrain.seed", "fit.seed", "diagnose.seed", "distill.seed"},
    "share": {"source.share", "target.share"},
    "start": {"encoder"},
    "images": {"source.plus", "pretrain.epochs"},
    ("byol-probe", "run"): {"encoder", "pretrain.activation", "source.plus", "pretrain.epochs"},
    ("activation", "images"): {"source.unlabelled", "source.classes", "source.a_class"},
    ("activation-hybrid", "images"): DATA_SET | {"pretrain.size", "fit.size"},
    "backbone": {"encoder", "pretrain.encoder"},
    ("backbones", "backbone"): {"pretrain.encoder", "pretrain.stem_stride", "pretrain.weight_decay"},  # as published
    ("original-byol", "backbone"): {"encoder", "pretrain.encoder", "snapshot"},
    ("supervised-encoders", "pretraining"): OBJECTIVE | {"source.unlabelled", "pretrain.projector"},
    ("compact-heads", "reads"): {"encoder", "fit.cut", "pretrain.encoder", "source.data"},
    ("hybrids", "reads"): {"encoder", "fit.cut", "patch", "fit.head"},
    ("hybrids", "head"): HEAD,
    ("hybrids-longer", "head"): HEAD,
}


@cache
def effective_settings(trial):
    """Every setting that the trial runs with, including the defaults that follow from other settings."""
    judge = trial.plan.judge
    tables = {"target": asdict(trial.target), judge: trial.evaluation}
    if judge == "fit":
        tables["fit"] = asdict(learner_for(trial.evaluation)[1])
    if trial.pretrains:
        tables |= {"source": asdict(trial.source), "pretrain": asdict(resolved_settings(trial.pretrain))}
    else:
        tables["pretrain"] = trial.architecture
    dotted = {f"{table}.{name}": value for table, settings in tables.items() for name, value in settings.items()}
    return dotted | asdict(trial.plan) | {"sweep": trial.sweep}


def differences(first, second):
    return {name for name in first.keys() & second.keys() if first[name] != second[name]}


@pytest.mark.parametrize("name", shipped_studies())
def test_arms_that_differ_in_one_column_differ_in_one_thing(name):
    for scale in scales_of(shipped_studies()[name])[1:]:
        for first, second in combinations(study(name, scale).trials, 2):
            columns = differences(first.labels, second.labels)
            if first.labels.keys() == second.labels.keys() and len(columns) == 1:
                (column,) = columns
                changed = differences(effective_settings(first), effective_settings(second))
                itself = {each for each in changed if each.rpartition(".")[2] == column}
                allowed = ONE_THING.get((name, column)) or ONE_THING.get(column, itself)
                assert changed and changed <= allowed, (scale, str(first), str(second), changed - allowed)


@pytest.mark.parametrize(
    "name", sorted(shipped_studies().keys() - {"distillation", "byol-probe"})
)  # from neither paper
def test_the_recorded_table_has_every_arm_and_seed_of_the_small_scale(name):
    trials = study(name, "small").trials
    columns = sorted({column for trial in trials for column in trial.labels} - {"seed"})
    planned_runs = Counter(tuple(str(trial.labels.get(column, "")) for column in columns) for trial in trials)
    with (RECORDED / f"{name}.csv").open(encoding="utf-8-sig") as file:
        recorded_runs = {tuple(row[column] for column in columns): int(row["runs"]) for row in csv.DictReader(file)}
    assert recorded_runs == planned_runs


def test_augmentations_are_removed_one_at_a_time():
    def steps(trial):
        preset = preset_named(trial.pretrain["augment"])
        views = [asdict(preset.view(number)) for number in (0, 1)]
        return {name for view in views for name, chance in view.items() if name.endswith("_chance") and chance}

    arms = [steps(trial) for trial in study("augmentation", "paper").trials if trial.labels["method"] == "BYOL"]
    assert all(later < earlier and len(earlier - later) == 1 for earlier, later in pairwise(arms))
    assert not arms[-1]


@pytest.mark.parametrize(("scale", "encoder_width"), [("small", 128), ("paper", 2048)])
def test_the_projectors_parts_all_keep_the_encoders_width(scale, encoder_width):
    for trial in study("components", scale).trials:
        assert trial.pretrain["projector_hidden"] == trial.pretrain["projector_out"] == encoder_width


def test_redundancy_is_reported_on_the_seen_classes():
    studies = [study(name, "paper") for name in shipped_studies()]
    assert not [each.name for each in studies if "redundancy" in each.layout.report]
    published = {each.name for each in studies if any("seen_redundancy" in row for row in each.published)}
    assert published == {"byol-predictor", "components", "epochs", "objectives", "projector"}


@pytest.mark.parametrize("name", ["hybrids", "compact-heads", "frozen-stages", "supervised-encoders"])
def test_compared_arms_get_the_same_sweep_image_and_views(name):
    for trial in study(name, "small").trials:
        assert trial.sweep == study("hybrids", "small").trials[0].sweep
        assert len({point["lr"] for point in trial.sweep}) > 1 < len({point["epochs"] for point in trial.sweep})
        settings = trial.evaluation
        assert settings.get("size", trial.pretrain["size"]) == 32
        assert (settings["cached_views"], settings["drop_path"], settings["standardise"]) == (0, 0, False)
    assert not any(trial.sweep for trial in study(name, "paper").trials)


MEDIUM = ["frozen-stages", "activation", "hybrids", "compact-heads", "weight-decay"]


@pytest.mark.parametrize("name", MEDIUM)
def test_at_the_medium_scale_every_arm_has_the_papers_images_one_sweep_and_three_seeds(name):
    medium = study(name, "medium")
    for trial in medium.trials:
        assert trial.sweep == [{"lr": 3e-4}, {"lr": 1e-3}, {"lr": 3e-3}]
        assert (trial.target.classes * trial.target.a_class, trial.pretrain["size"]) == (2200, 96)
        assert replace(trial.source, plus="") == replace(trial.target, data="stl10")
    assert set(Counter(str(trial.labels | {"seed": 0}) for trial in medium.trials).values()) == {3}
    for row in medium.published:
        stated = {key: cell for key, cell in row.items() if key not in FIGURES}
        is_run = any(stated.items() <= trial.labels.items() for trial in medium.trials)
        assert is_run or name in ("activation", "weight-decay"), row  # these have only some of the paper's rows


def test_a_cct_on_pixels_and_a_hybrid_one_have_equally_many_tokens():
    shapes = Encoder(EncoderSpec("resnet18-slim", 96)).shapes
    tokens = {}
    for trial in study("compact-heads", "medium").trials:
        head, cut = trial.evaluation["head"], trial.evaluation["cut"]
        if head.startswith("cct") and trial.labels["seed"] == 0:
            tokens[head, cut] = len(TransformerHead(head, *shapes[cut][:2], classes=5).positions)
    assert tokens["cct-2/3x1", "layer2"] == tokens["cct-2/3x4", "pixels"] == 36
    assert (tokens["cct-2/3x1", "layer3"], tokens["cct-2/3x1", "pixels"]) == (9, 2304)


def test_weight_decay_is_tried_coupled_and_decoupled():
    for scale in ("medium", "paper"):
        assert {trial.pretrain["optimiser"] for trial in study("weight-decay", scale).trials} == {"adam", "adamw"}


def test_table_9s_resnet_50_is_pretrained_on_imagenet():
    trials = [trial for trial in study("compact-heads", "paper").trials if trial.pretrains]
    assert {(trial.pretrain["encoder"], trial.source.data, trial.target.data) for trial in trials} == {
        ("resnet18", "stl10", "stl10"),
        ("resnet50", "imagenet", "stl10"),
    }


def test_table_5s_encoders_are_taken_after_the_papers_epochs(tmp_path):
    trials = [Trial(settings=each, work=tmp_path) for each in study("original-byol", "paper").trials if each.pretrains]
    assert {trial.pretraining.encoder: trial.epoch for trial in trials} == {"resnet18": 300, "resnet50": 400}


def test_the_mean_over_domains_is_the_papers_over_eleven(tmp_path):
    domains = study("domains", "paper")
    trial = Trial(settings=domains.trials[0], work=tmp_path)
    rows = [row for row in domains.published if row.items() >= trial.settings.labels.items()]
    accuracies = {row["domain"]: row["accuracy"] / 100 for row in rows if row["domain"] != "mean"} | {"isic": 0.0}
    results = []
    for domain, accuracy in accuracies.items():
        settings = replace(trial.settings, labels=trial.settings.labels | {"domain": domain})
        results.append((replace(trial, settings=settings), {"rows": [{"accuracy": accuracy}]}))
    _, (*by_domain, mean) = tabulate(domains, results)
    assert len(by_domain) == 12
    assert mean["accuracy"] == pytest.approx(0.8222, abs=5e-5) == mean["accuracy_paper"]
