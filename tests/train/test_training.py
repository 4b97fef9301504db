import io
import json
import os
import signal
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL_PROJECTOR, TINY, assert_same_weights, striped_set, weights_of
from killer import KILLED, before_each_change, forks, in_another_process
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import regraft
from regraft import RegraftError
from regraft.core.run_folder import RunFolder
from regraft.core.settings import TrainSettings
from regraft.networks.runtime.kernels import fast_kernels
from regraft.tasks.whole_image.learners.supervised_loss import Supervised
from regraft.train import loop as loop_module
from regraft.train.batches import CachedViews
from regraft.train.checkpoints import load_checkpoint, save_checkpoint
from regraft.train.launching import launch
from regraft.train.loop import Loop
from regraft.train.schedules import Schedule

FEATURES, LABELS = np.random.default_rng(0).normal(size=(33, 6)).astype("f"), np.arange(33) % 3
SHORT = {**TINY, **SMALL_PROJECTOR, "stem_stride": 4, "epochs": 2, "batch_size": 12, "snapshots": 0}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def loop_of(head, run=None, pinned_batch=True, **settings):
    chosen = TrainSettings(**{"epochs": 3, "batch_size": 16} | settings)
    batches, fabric = (
        CachedViews([FEATURES], LABELS, np.arange(33), torch.device("cpu")),
        launch("cpu", chosen.precision),
    )
    return Loop(Supervised(nn.Identity(), head, torch.ones(3)), batches, chosen, fabric, run, pinned_batch=pinned_batch)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("name", ["sgd", "adam", "adamw"])
def test_the_loop_does_what_a_plain_one_does(name, accumulate):
    ours, plain = network(), network()
    loop = loop_of(ours, optimiser=name, lr=0.05, weight_decay=0.1, accumulate=accumulate, clip_gradients=0.3)
    history, losses = loop.train(), []
    groups = [
        {"params": [plain[0].weight, plain[2].weight], "weight_decay": 0.1},
        {"params": [plain[0].bias, plain[2].bias]},
    ]
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name]
    optimiser = kind(groups, lr=0.05, weight_decay=0, **({"momentum": 0.9, "nesterov": True} if name == "sgd" else {}))
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 6)
    for _, rows in loop.schedule.batches(0):
        optimiser.zero_grad()
        losses.append(F.cross_entropy(plain(torch.from_numpy(FEATURES[rows])), torch.from_numpy(LABELS[rows])))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        optimiser.step()
        rates.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)
    assert [row["loss"] for row in history] == pytest.approx(torch.stack(losses).view(3, 2).mean(1).tolist(), rel=1e-4)


def test_schedules_by_hand():
    warm = Schedule(
        TrainSettings(epochs=23, batch_size=512, lr=0.4, lr_batch_size=1024, warmup_epochs=3, warmup_from=0.25), 1024
    )
    assert [warm.learning_rate(step) for step in (0, 3, 6, 26, 46)] == pytest.approx([0.05, 0.125, 0.2, 0.1, 0])
    steps = Schedule(TrainSettings(epochs=50, batch_size=8, lr=1, schedule="step", drops=(0.5, 0.74)), 8)
    assert [steps.learning_rate(step) for step in (24, 25, 36, 37)] == pytest.approx([1, 0.1, 0.1, 0.01])


def test_batches_are_full_shuffled_and_shared_out():
    settings = TrainSettings(epochs=2, batch_size=8)
    alone = [rows for _, rows in Schedule(settings, 17).batches(0)]
    assert [len(rows) for rows in alone] == [8] * 4
    assert len({*alone[0], *alone[1]}) == 16
    assert set(alone[0]) != set(alone[2])
    shared = [[rows for _, rows in Schedule(settings, 17, 2).batches(1, rank)] for rank in range(2)]
    assert (np.hstack(shared) == alone[1:]).all()
    assert Schedule(settings, 5).batch_size == 5


def test_mixed_precision_trains():
    history = loop_of(network(), precision="bfloat16", epochs=10).train()
    assert history[-1]["loss"] < history[0]["loss"]


class Hooked(nn.Module):
    def __init__(self, hook):
        super().__init__()
        self.inner, self.hook, self.calls = network(), hook, 0

    def forward(self, features):
        self.calls += 1
        return self.inner(self.hook(features, self.calls))


def test_lasting_nan_stops_and_keeps_the_last_good_checkpoint(tmp_path):
    head = Hooked(lambda features, call: features if call <= 3 else features * torch.nan)
    with pytest.raises(RegraftError, match="diverged"):
        loop_of(head, RunFolder(tmp_path), checkpoint_seconds=0).train()
    state = load_checkpoint(tmp_path / "checkpoints")
    assert state["step"] == 3
    assert all(tensor.isfinite().all() for tensor in state["objective"].values())


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory (MPS allocated:")])
def test_out_of_memory_halves_an_automatic_batch_and_stops_a_pinned_one(error):
    def limited(features, call):
        if len(features) > 4:
            raise error
        return features

    halved, whole = Hooked(limited), network()
    loop_of(halved, pinned_batch=False).train(), loop_of(whole).train()
    torch.testing.assert_close(halved.inner.state_dict(), whole.state_dict())
    with pytest.raises(RegraftError, match="--batch-size"):
        loop_of(Hooked(limited)).train()


def test_ctrl_c_during_the_last_checkpoint_lets_it_finish(tmp_path, monkeypatch):
    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        save_checkpoint(*arguments)

    monkeypatch.setattr(loop_module, "save_checkpoint", interrupted)
    with pytest.raises(KeyboardInterrupt):
        loop_of(network(), RunFolder(tmp_path)).train()
    assert load_checkpoint(tmp_path / "checkpoints")["step"] == 6


def test_a_second_ctrl_c_inside_torchs_writer_is_not_taken_for_a_full_disk(tmp_path, monkeypatch):
    class Interrupted(io.BytesIO):
        def write(self, content):
            if len(content) == 4000:
                raise KeyboardInterrupt
            return super().write(content)

    save = torch.save
    monkeypatch.setattr(torch, "save", lambda state, file: save(state, Interrupted()))
    with pytest.raises(KeyboardInterrupt):
        save_checkpoint(tmp_path, {"step": 1, "weights": torch.zeros(1000)})


@pytest.mark.parametrize("has_one_shape", [True, False])
def test_cudnn_tunes_its_kernels_only_while_batches_of_one_shape_train(has_one_shape):
    seen = set()
    loop = loop_of(Hooked(lambda features, call: seen.add(torch.backends.cudnn.benchmark) or features))
    if not has_one_shape:  # another kind of batches, as a detector has
        loop.batches = SimpleNamespace(labels=LABELS, prepare=loop.batches.prepare)
    loop.train()
    assert seen == {has_one_shape}
    assert not torch.backends.cudnn.benchmark


def interrupt_after(steps):
    taken = count(1)
    return register_optimizer_step_post_hook(
        lambda *_: signal.raise_signal(signal.SIGINT) if next(taken) == steps else None
    )


def losses_in(folder):
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("pretrain", SHORT | {"objective": "byol", "optimiser": "lars"}),
        ("pretrain", SHORT | {"objective": "moco"}),
        ("pretrain", SHORT | {"objective": "softmax"}),
        ("fit", TINY | {"head": "cvt-2/2", "cut": "layer2", "epochs": 3, "batch_size": 8}),
        ("fit", TINY | {"head": "finetune", "cut": "layer2", "epochs": 3, "batch_size": 8}),
    ],
)
@pytest.mark.usefixtures("without_charts")
def test_ctrl_c_mid_epoch_then_resume_gives_the_same_weights(photos, tmp_path, command, settings):
    run = getattr(regraft, command)
    run(photos / "train", out=tmp_path / "unbroken", **settings)
    with interrupt_after(4), pytest.raises(KeyboardInterrupt):
        run(photos / "train", out=tmp_path / "broken", **settings)
    assert load_checkpoint(tmp_path / "broken" / "checkpoints")["step"] == 4
    run(photos / "train", out=tmp_path / "broken", resume=True, **settings)
    assert_same_weights(tmp_path / "unbroken", tmp_path / "broken")
    assert losses_in(tmp_path / "unbroken") == losses_in(tmp_path / "broken")


@forks
@pytest.mark.usefixtures("without_charts")
def test_a_killed_run_with_a_damaged_checkpoint_resumes_to_the_same_weights(photos, tmp_path, caplog):
    settings = SHORT | {"objective": "byol"}
    killed = tmp_path / "killed"

    def run_until_step_4():
        has_saved = (killed / "checkpoints" / "step-000000004.pt").exists
        before_each_change(killed, lambda path: has_saved() and os.kill(os.getpid(), signal.SIGKILL))
        regraft.pretrain(photos / "train", out=killed, checkpoint_seconds=0, **settings)

    assert in_another_process(run_until_step_4) == KILLED
    assert not (killed / "config.json").exists()
    with max(killed.glob("checkpoints/step-*.pt")).open("rb+") as newest:
        newest.seek(-1_000_000, os.SEEK_END)
        newest.write(b"damage")
    regraft.pretrain(photos / "train", out=killed, resume=True, **settings)
    regraft.pretrain(photos / "train", out=tmp_path / "unbroken", **settings)
    assert "is damaged" in caplog.text
    assert_same_weights(killed, tmp_path / "unbroken")


@pytest.mark.usefixtures("without_charts")
def test_resuming_with_other_settings_or_data_names_the_difference(photos, tmp_path):
    regraft.pretrain(photos / "train", out=tmp_path, **SHORT)
    with pytest.raises(RegraftError, match="seed was 0 and is now 1"):
        regraft.pretrain(photos / "train", out=tmp_path, resume=True, seed=1, **SHORT)
    with pytest.raises(RegraftError, match="the data changed"):
        regraft.pretrain(photos / "test", out=tmp_path, resume=True, **SHORT)


@pytest.mark.usefixtures("without_charts")
def test_pretraining_learns_and_its_encoder_is_used(tmp_path):
    images, labels = striped_set(16)
    folder = regraft.pretrain(
        images, labels, out=tmp_path / "encoder", **SHORT | {"epochs": 6, "lr": 4.0, "augment": "shift-flip"}
    )
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert rows[-1]["loss"] < rows[0]["loss"] / 2
    assert rows[-1]["probe_accuracy"] > 0.9
    regraft.fit(images, labels, encoder=folder, out=tmp_path / "model")
    key = "encoder.net.layer3.0.conv1.weight"
    assert torch.equal(weights_of(folder)[key], weights_of(tmp_path / "model")[f"branches.0.{key}"])
    continued = regraft.pretrain(
        images, out=tmp_path / "more", **SHORT | {"objective": "byol", "encoder": folder, "scratch": False, "lr": 0}
    )
    assert torch.equal(weights_of(folder)[key], weights_of(continued)[key])
    with pytest.raises(RegraftError, match="would be lost"):
        regraft.pretrain(images, labels, encoder=folder, out=folder, overwrite=True)


def test_collapse_is_warned_of_during_the_run_and_in_the_report(tmp_path, caplog):
    images, _ = striped_set(8)
    regraft.pretrain(images, out=tmp_path / "healthy", objective="byol", **SHORT)
    assert "collapsed" not in caplog.text
    crushing = {"weight_decay": 1000.0, "lr": 1e-3, "lr_batch_size": 0, "schedule": "constant"}
    crushing["refresh_batch_norm"] = False  # which would scale the crushed features up again
    regraft.pretrain(images, out=tmp_path / "crushed", objective="byol", **SHORT | crushing)
    assert "collapsed" in caplog.text
    assert "has collapsed" in (tmp_path / "crushed" / "report.html").read_text()


@pytest.mark.parametrize(("shape", "stride"), [((1, 1), 1), ((2, 2), 1), ((3, 2), 1), ((2, 2), 2), ((5, 6), 2)])
def test_the_kernel_for_small_maps_is_a_convolution(shape, stride):
    layer, maps = nn.Conv2d(64, 5, 3, stride, 1, bias=False), torch.randn(3, 64, *shape, requires_grad=True)
    with fast_kernels(torch.device("cpu"), torch.float32):
        ours = layer(maps)
    assert "SmallConvolution" in ours.grad_fn.name()
    theirs, pull = layer(maps), torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, (maps, layer.weight), pull) for each in (ours, theirs)))
