import copy
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL_PROJECTOR
from lightly.loss import NegativeCosineSimilarity, NTXentLoss
from lightly.models.utils import update_momentum
from lightly.utils.lars import LARS
from lightly.utils.scheduler import cosine_schedule
from torch import nn

from regraft.core.settings import PretrainSettings
from regraft.networks.encoders.encoder import Encoder, EncoderSpec
from regraft.nn import BYOLLoss, CosineClassifier, InfoNCELoss, SupConLoss
from regraft.research.objectives.contrast import Queue, SplitBatchNorm
from regraft.research.objectives.table import OBJECTIVES
from regraft.train.optimisers import build_optimiser

LABELS = torch.tensor([0, 1, 2, 0, 1, 2, 0, 1])


def built(name, images=100, **pinned):
    kind = OBJECTIVES[name]
    settings = PretrainSettings.from_layers(kind.defaults(pinned), SMALL_PROJECTOR, {"batch_size": 8}, pinned)
    return kind(Encoder(EncoderSpec("resnet10-narrow", 16, 1)), settings, 3, images).train(), settings


def views():
    return [torch.rand(8, 3, 16, 16), torch.rand(8, 3, 16, 16)]


def cosine(a, b):
    return float(a @ b / (a.norm() * b.norm()))


def test_byol_loss_is_the_squared_distance_of_unit_vectors():
    predictions, targets = torch.randn(5, 7, requires_grad=True), torch.randn(5, 7, requires_grad=True)
    loss = BYOLLoss()(predictions, targets)
    torch.testing.assert_close(loss, (F.normalize(predictions) - F.normalize(targets)).square().sum(1).mean())
    torch.testing.assert_close(loss, 2 + 2 * NegativeCosineSimilarity()(predictions, targets))
    loss.backward()
    assert targets.grad is None


def test_info_nce_against_a_loop_and_lightly():
    queries, keys, negatives = torch.randn(4, 6), torch.randn(4, 6), F.normalize(torch.randn(16, 6))
    naive = 0
    for query, key in zip(queries, keys, strict=True):
        own = math.exp(cosine(query, key) / 0.2)
        naive -= math.log(own / (own + sum(math.exp(cosine(query, other) / 0.2) for other in negatives))) / 4
    theirs = NTXentLoss(0.2, memory_bank_size=(16, 6))
    theirs.memory_bank.bank.copy_(negatives)
    loss = InfoNCELoss(0.2)(queries, keys, negatives)
    assert float(loss) == pytest.approx(naive, rel=1e-5)
    torch.testing.assert_close(loss, theirs(queries, keys))


def test_supcon_against_a_loop():
    queries, keys, labels = torch.randn(3, 6), torch.randn(8, 6), torch.tensor([0, 2, 9])
    naive = 0
    for query, label in zip(queries[:2], labels, strict=False):  # the third has no positive
        scores = [math.exp(cosine(query, key) / 0.07) for key in keys]
        own = [-math.log(score / sum(scores)) for score, other in zip(scores, LABELS, strict=True) if other == label]
        naive += sum(own) / len(own) / 2
    assert float(SupConLoss(0.07)(queries, labels, keys, LABELS)) == pytest.approx(naive, rel=1e-5)


@pytest.mark.parametrize("name", ["softmax", "cosine"])
@torch.no_grad()
def test_supervised_losses_against_a_loop(name):
    (objective, _), batch = built(name), views()
    layer, naive = objective.classifier, 0
    for features, label in zip(objective.projector(objective.encoder(batch[0])), LABELS, strict=True):
        logits = (
            [30 * cosine(features, w) for w in layer.weight]
            if name == "cosine"
            else layer.weight @ features + layer.bias
        )
        naive += (math.log(sum(map(math.exp, logits))) - float(logits[label])) / 8
    assert float(objective(batch, LABELS)) == pytest.approx(naive, rel=1e-4)


def test_losses_stay_in_float32_under_mixed_precision():
    first, second, labels = torch.randn(4, 6).bfloat16(), torch.randn(4, 6).bfloat16(), LABELS[:4]
    classifier = CosineClassifier(6, 3)

    def losses():
        contrasts = InfoNCELoss()(first, second, second), SupConLoss()(first, labels, second, labels)
        return BYOLLoss()(first, second), classifier(first), *contrasts

    with torch.autocast("cpu", torch.bfloat16):
        mixed = losses()
    assert {loss.dtype for loss in mixed} == {torch.float32}
    torch.testing.assert_close(mixed, losses())


def test_byol_steps_as_lightlys_parts_do():
    ours, settings = built(
        "byol", optimiser="lars", lr=2.0, weight_decay=1e-3, target_momentum=0.9, predictor_lr_factor=1
    )
    optimiser = build_optimiser(ours.double().groups(), settings)  # so that rounding does not grow over the steps
    online, predictor = copy.deepcopy((nn.Sequential(ours.encoder, ours.projector), ours.predictor))
    target, parameters = copy.deepcopy(online), [*online.parameters(), *predictor.parameters()]
    weights, rest = ([each for each in parameters if (each.ndim > 1) == wanted] for wanted in (True, False))
    their_optimiser = LARS([{"params": weights, "weight_decay": 1e-3}, {"params": rest}], lr=2.0, momentum=0.9)
    for step in range(3):
        first, second = batch = [view.double() for view in views()]
        loss = ours(batch, LABELS)
        pairs = [(predictor(online(a)), target(b).detach()) for a, b in ((first, second), (second, first))]
        their_loss = sum(2 + 2 * NegativeCosineSimilarity()(*pair) for pair in pairs)
        torch.testing.assert_close(loss, their_loss.float(), atol=1e-4, rtol=0)
        for each_loss, each_optimiser in ((loss, optimiser), (their_loss, their_optimiser)):
            each_optimiser.zero_grad()
            each_loss.backward()
            each_optimiser.step()
        ours.after_step(step / 10)
        update_momentum(online, target, cosine_schedule(step, 11, 0.9, 1))
        torch.testing.assert_close(list(ours.encoder.parameters()), list(online[0].parameters()), atol=1e-4, rtol=0)
        torch.testing.assert_close(list(ours.target.parameters()), list(target.parameters()), atol=1e-4, rtol=0)


def test_the_target_trains_on_its_batch_and_averages_no_buffers():
    objective, _ = built("byol", activation="leaky-relu")
    assert all(module.training for module in objective.target.modules())
    assert isinstance(objective.predictor[2], nn.LeakyReLU)
    objective.encoder.net.bn1.running_mean.fill_(5)
    objective.after_step(0)
    assert objective.target.network[0].net.bn1.running_mean.abs().max() == 0


@pytest.mark.parametrize("projector", ["mlp", "none"])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_reaches_every_weight(name, projector):
    objective, _ = built(name, projector=projector)
    objective(views(), LABELS).backward()
    assert all(each.grad.isfinite().all() for each in objective.parameters() if each.requires_grad)
    assert objective.encoder.net.conv1.weight.grad.abs().max() > 0


@pytest.mark.parametrize("projector", ["none", "linear"])
def test_byol_without_an_mlp_projector_has_no_mlp_above_the_encoder(projector):
    objective, _ = built("byol", projector=projector)
    assert {type(layer) for layer in (*objective.projector, *objective.predictor)} == {nn.Linear}
    assert len(built("byol", projector=projector, predictor="mlp")[0].predictor) == 4


def test_mocos_versions():
    (first, first_settings), (second, second_settings) = built("moco", projector="linear"), built("moco")
    assert ([type(layer) for layer in first.projector], first_settings.temperature) == ([nn.Linear], 0.07)
    assert ([type(layer) for layer in second.projector], second_settings.temperature) == (
        [nn.Linear, nn.ReLU, nn.Linear],
        0.2,
    )


@pytest.mark.parametrize("name", ["moco", "supcon"])
@torch.no_grad()
def test_moco_queues_keys_after_the_loss_and_supcon_before(name):
    (objective, _), batch = built(name, images=20, batch_norm_splits=1), views()
    before = objective.queue.keys.clone()
    queries, keys = objective.projector(objective.encoder(batch[0])), objective.target(batch[1])
    loss = objective(batch, LABELS)
    assert len(before) == 20  # never more than the data holds
    torch.testing.assert_close(objective.queue.keys[:8], keys, atol=1e-4, rtol=0)  # unshuffled again
    if name == "moco":
        expected = InfoNCELoss(0.2)(queries, keys, before)
    else:
        expected = SupConLoss()(queries, LABELS, torch.cat([keys, before[8:]]), F.pad(LABELS, (0, 12), value=-9))
    torch.testing.assert_close(loss, expected, atol=1e-3, rtol=0)


def test_the_queue_wraps_round():
    queue = Queue(5, 1)
    for start in (0, 3):
        queue.push(torch.arange(start, start + 3.0)[:, None], torch.arange(start, start + 3))
    assert queue.labels.tolist() == queue.keys.flatten().tolist() == [5, 1, 2, 3, 4]


def test_split_batch_norm_normalises_each_part_alone():
    norm, batch = nn.BatchNorm2d(3), torch.randn(8, 3, 2, 2)
    with SplitBatchNorm(4):
        split = norm(batch)
    torch.testing.assert_close(split, torch.cat([nn.BatchNorm2d(3)(part) for part in batch.chunk(4)]))


@torch.no_grad()
def test_a_key_is_normalised_among_other_images_than_its_query():
    (objective, _), (batch, _) = built("moco", batch_norm_splits=4), views()
    queries, keys = objective.queries_and_keys([batch, batch])  # both networks are still the same
    assert (queries - keys).abs().max() > 0.01
