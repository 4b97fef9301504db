"""Timing regraft and its peers in turn, and regraft's side of a training benchmark."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from common import empty_cache

from regraft.core.allocator import keep_freed_memory
from regraft.core.settings import PretrainSettings
from regraft.data.sources import open_splits
from regraft.data.store import build_store, side_for_crops
from regraft.networks.augment.presets import preset_named
from regraft.networks.augment.views import Viewer
from regraft.networks.encoders.opening import open_encoder
from regraft.research.objectives.table import OBJECTIVES
from regraft.train.batches import LiveViews
from regraft.train.launching import launch
from regraft.train.loop import Loop


def rate(work):
    """Items a second. `work` returns how many it did."""
    started = time.perf_counter()
    count = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return count / (time.perf_counter() - started)


def race(ours, peers, rounds=3):
    """Median rates, and regraft's ratio to each peer: the median, lowest and highest of the rounds."""
    rates = [{name: rate(work) for name, work in {"regraft": ours, **peers}.items()} for _ in range(rounds)]
    ratios = {name: [each["regraft"] / each[name] for each in rates] for name in peers}
    return {
        "per_second": {name: round(statistics.median(each[name] for each in rates), 2) for name in rates[0]},
        "ratio": {name: [round(f(own), 2) for f in (statistics.median, min, max)] for name, own in ratios.items()},
    }


class Apart:
    """A peer in a process of its own, where regraft's tuning of the allocator does not reach it."""

    def __init__(self, kind, *arguments, **options):
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pool.submit(_build_peer, kind, arguments, options, multiprocessing.get_start_method()).result()

    def epoch(self, *arguments):
        return self.pool.submit(_peer_epoch, arguments).result()


def _build_peer(kind, arguments, options, start_method):
    global _peer
    multiprocessing.set_start_method(start_method, force=True)  # its DataLoader starts workers as it would anywhere
    _peer = kind(*arguments, **options)


def _peer_epoch(arguments):
    return _peer.epoch(*arguments)


def best_loader(peer, batch_sizes):
    """The batch size and number of workers that the peer is fastest with."""
    workers = sorted({0, os.cpu_count()})
    trials = [(batch_size, count) for batch_size in batch_sizes for count in workers]
    return max(trials, key=lambda trial: rate(partial(peer.epoch, *trial)))


class Pretraining:
    """An epoch as `pretrain` runs it, from listing the files on, without the probe, checkpoints and report."""

    def __init__(self, folder, objective, **pinned):
        keep_freed_memory()  # as the command line does
        kind = OBJECTIVES[objective]
        shared = {
            "scratch": True,
            "epochs": 1,
            "optimiser": "sgd",
            "lr": 0.06,
            "projector_hidden": 1024,
            "predictor_lr_factor": 1,
        }
        self.settings = PretrainSettings.from_layers(kind.defaults({}), shared, pinned)
        self.folder, self.objective = folder, kind(open_encoder(self.settings), self.settings, 100, 0)
        self.fabric, self.waiting = launch(self.settings.device), []

    def views(self):
        images, size = open_splits(self.folder)["train"], self.settings.size
        viewer = Viewer(build_store(images, side_for_crops(images, size)), size, self.fabric.device, resident=True)
        return LiveViews(viewer, preset_named(self.settings.augment), self.objective.view_count, 0)

    def train(self, batches):
        loop = Loop(self.objective, batches, self.settings, self.fabric)
        history = loop.train()
        self.waiting.append(sum(row["input_seconds"] for row in history) / sum(row["seconds"] for row in history))
        return loop.step * loop.schedule.batch_size

    def epoch(self):
        with empty_cache():
            return self.train(self.views())
