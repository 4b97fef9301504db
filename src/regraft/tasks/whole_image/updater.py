"""How a model of whole images is updated: its ridge head is fitted again, to the old features and the new ones.

The quick model makes every choice anew, so it becomes the model that `fit` would give. A searched model keeps what the
search chose. New images had no say in that, and the old ones keep the correction that their scores were given for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from regraft.core.progress import say
from regraft.core.text import counted
from regraft.data.image_set import UNLABELLED, ImageSet
from regraft.data.learnt import Learnt
from regraft.data.store import PixelStore
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor, Features, tensors
from regraft.features.ridge import USUAL_PENALTY
from regraft.networks.heads import standardising_head
from regraft.networks.pooling import CELLS, base_stage
from regraft.networks.runtime.inference import Inference
from regraft.tasks.entry import first_rows_of
from regraft.tasks.learner import Attempt, Fitted, TrainingData, Updater
from regraft.tasks.whole_image.learner import QUICK_UNLABELLED
from regraft.tasks.whole_image.learners.context import MOST_IMAGES_FOR_CELLS, FitContext, with_best_encoding
from regraft.tasks.whole_image.learners.probe import Probe
from regraft.tasks.whole_image.learners.ridge import Candidate, NamePrior, candidate_of, finish
from regraft.tasks.whole_image.report.gathering import gathered_report
from regraft.tasks.whole_image.search.proposals import self_training
from regraft.tasks.whole_image.task import CVScore


class _KeptFeatures(FeatureExtractor):
    """Takes the features of the images that a model knows from its run, and extracts only those of the others."""

    def __init__(self, inference: Inference, learnt: Learnt, branches: Sequence[Branch]) -> None:
        super().__init__(inference)
        self.learnt, self.branches = learnt, branches
        self._of_stores: WeakKeyDictionary[PixelStore, dict[object, np.ndarray]] = WeakKeyDictionary()

    def __call__(self, branches: Sequence[Branch], store: PixelStore) -> Features:
        if store not in self._of_stores:
            rows, stages = self.learnt.rows_of(store), _stages(self.branches)
            features = [self.learnt.features[f"stage{place}"][rows] for place in range(len(stages))]
            if len(new := np.flatnonzero(rows < 0)):
                for own, extracted in zip(features, super().__call__(self.branches, store.subset(new)), strict=True):
                    own[new] = extracted
            self._of_stores[store] = dict(zip(stages, features, strict=True))
        return [self._of_stores[store][stage] for stage in _stages(branches)]


def _stages(branches: Sequence[Branch]) -> list[tuple[object, str]]:
    return [(branch.encoder, stage) for branch in branches for stage in branch.stages]


@dataclass(frozen=True, eq=False, kw_only=True)
class _UpdateContext(FitContext):
    first: Branch  # of the model

    @cached_property
    def branch(self) -> Branch:
        """The run has the features of no other stages than the model's."""
        return self.first.changed(stages=[stage for stage in self.first.stages if stage == base_stage(stage)])

    def stage_scores(self, probe: Probe) -> dict[str, CVScore]:
        """The first report has compared the stages, and an update chooses none."""
        return {}


class WholeImageUpdater(Updater):
    heads = ("joined", "linear")

    def most_unlabelled(self, labelled: int) -> int:
        kept = int((self.learnt.images.labels == UNLABELLED).sum())
        return max(kept, QUICK_UNLABELLED) if self_training.takes_unlabelled(labelled) else 0

    def fit(self, data: TrainingData[ImageSet]) -> Fitted:
        say(f"Fitting {self.task.subject} to {counted(len(data.train), 'image')}, old and new.")
        kept = self.learnt.features
        branches = [
            Branch(own.encoder, own.stages, own.pooling, own.views, is_adapted=bool(is_adapted))
            for own, is_adapted in zip(self.model.network.branches, kept["is_adapted"], strict=True)
        ]
        context: FitContext = _UpdateContext(
            **vars(self.job),
            task=self.task,
            train=data.train.store,
            folds=data.folds,
            unlabelled=data.unlabelled,
            encoder=branches[0].encoder,
            extractor=_KeptFeatures(self.job.inference, self.learnt, branches),
            images_to_score=data.images_to_score,
            first=branches[0],
        )
        context = with_best_encoding(context)
        if len(data.train) > MOST_IMAGES_FOR_CELLS:
            branches = [own.changed(stages=[s for s in own.stages if not s.endswith(CELLS)]) for own in branches]
        attempts, optimism = [], None
        if "optimism" in kept:
            candidate, optimism = self._as_searched(context, branches), self._optimism(context)
            attempts.append(Attempt("what the search chose for the first model", "kept"))
        else:
            candidate = candidate_of(context, context.sample, branches)
        if proposal := self_training.propose(context, candidate):
            taught = proposal.run(candidate)
            attempts.append(Attempt(proposal.name, "kept" if taught else "did not help"))
            candidate = taught or candidate
        result = replace(finish(context, candidate, optimism), attempts=attempts)
        return Fitted(
            model=result.model,
            held_out=result.out_of_fold,
            report=partial(gathered_report, context, result, data.has_validation_split),
            kept=result.kept,
        )

    def _as_searched(self, context: FitContext, branches: Sequence[Branch]) -> Candidate:
        """Return the candidate with the model's own weights of its stages, and its prior from the classes' names."""
        kept, features = self.learnt.features, context.features(branches)
        places = [_stages(self.model.network.branches).index(stage) for stage in _stages(branches)]
        weights, prior = self.model.network.head.shares.cpu()[places], None
        if "name_prior" in kept:
            place = places.index(int(kept["name_prior_stage"]))
            head = standardising_head(tensors([features[place]]), context.task.output_count)
            weight = self._for_new_classes(kept["name_prior"].T).T * head.get_buffer("standardise.0.spread")
            head.classifier.load_state_dict({"weight": weight, "bias": torch.zeros(len(weight))})
            prior = NamePrior(place, head)
        candidate = Candidate(
            branches=branches,
            kernel_weights=weights / weights.sum(),
            probe=context.probe,
            out_of_fold=torch.empty(0),
            name_prior=prior,
        )
        probe, frozen = candidate.with_prior(context, context.probe), candidate.frozen_stages
        if "out_of_fold" in kept and self.learnt.is_all_of(context.train):
            return replace(candidate, probe=probe, out_of_fold=torch.tensor(kept["out_of_fold"]))
        # An adapted encoder has seen the old labels, so the images are scored without it, as in self-training.
        shares = weights[frozen] / weights[frozen].sum()
        fit = probe.fit_head([features[place] for place in frozen], shares, [USUAL_PENALTY])[1]
        return replace(candidate, probe=probe, out_of_fold=fit.out_of_fold)

    def _optimism(self, context: FitContext) -> Tensor:
        """Return what each image's scores owe to its say in the search. A new image of an old group shares in that."""
        kept, rows = self.learnt.features["optimism"], self.learnt.rows_of(context.train)
        rows[rows >= len(kept)] = -1  # it had no label then
        groups, is_old = context.folds.groups, rows >= 0
        if is_old.any():
            rows[~is_old] = np.append(rows[is_old], -1)[first_rows_of(groups[is_old], groups)[~is_old]]
        return self._for_new_classes(np.pad(kept, ((0, 1), (0, 0)))[rows])

    def _for_new_classes(self, values: np.ndarray) -> Tensor:
        """Return columns for the new model's outputs from those for the old one's. A new class gets zeros."""
        places = {name: place for place, name in enumerate(self.model.task_definition.output_labels)}
        columns = [places.get(name, -1) for name in self.task.output_labels]
        return torch.from_numpy(np.pad(values, ((0, 0), (0, 1)))[:, columns])
