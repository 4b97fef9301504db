"""How an anomaly model is updated: its heads are fitted again, at its resolution, to the old patches and the new."""

from functools import partial

import numpy as np

from regraft.data.image_set import ImageSet
from regraft.tasks.anomaly.entry import HEADS
from regraft.tasks.anomaly.kept_patches import KeptPatches
from regraft.tasks.anomaly.learner import AnomalyContext, HeldOut, refit_anomaly_model, thresholded_model
from regraft.tasks.anomaly.network import AnomalyNetwork
from regraft.tasks.anomaly.report import anomaly_report
from regraft.tasks.learner import Attempt, Fitted, Kept, TrainingData, Updater


class AnomalyUpdater(Updater):
    heads = HEADS

    def fit(self, data: TrainingData[ImageSet]) -> Fitted:
        learnt, old, train = self.learnt, self.model.network, data.train.store
        context = AnomalyContext(
            **vars(self.job),
            task=self.task,
            train=train,
            folds=data.folds,
            encoder=old.branch.branch.encoder,
            images_to_score=data.images_to_score,
            kept=KeptPatches.of(learnt, train),
        )
        if learnt.is_all_of(train) and self.task.classes == self.model.classes:  # so only the threshold is new
            scores = zip(learnt.held_out.tolist(), learnt.answers["score"].tolist(), strict=True)
            answers = [HeldOut(row, score, np.empty((0, 0))) for row, score in scores]
            model, held_out = thresholded_model(context, AnomalyNetwork(old.branch, old.head), self.model.head, answers)
            attempts, kept = [Attempt("the model as it was", "kept")], Kept([train], learnt.features)
        else:
            model, held_out, attempts, kept = refit_anomaly_model(context, old.branch)
        return Fitted(model=model, held_out=held_out, report=partial(anomaly_report, model, attempts), kept=kept)
