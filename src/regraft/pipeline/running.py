"""What `fit` and `distill` share around the learning itself: the run, the training data, scoring and saving."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from regraft.core import limits
from regraft.core.budget import Budget
from regraft.core.keywords import ClassWeight
from regraft.core.processes import on_first_process
from regraft.core.progress import say, warn
from regraft.core.run_folder import FREE_TO_CHANGE, claimed_run
from regraft.core.text import counted
from regraft.data.copies.duplicates import duplicate_groups, warn_of_conflicts
from regraft.data.folds import Folds, random_sample
from regraft.data.image_set import ImageSet
from regraft.data.images.items import TYPICAL, clip_of, ways_picked
from regraft.data.learnt import Learnt, stand_ins, stored_bytes
from regraft.data.store import PixelStore, build_store
from regraft.data.tables.label_cells import cell_text, label_text
from regraft.networks.runtime.inference import Inference
from regraft.pipeline.reading import Images, Request
from regraft.tasks.entry import Ability
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.learner import Fitted, Job, TrainingData
from regraft.tasks.task import LEAST_IMAGES, Evaluation, Task
from regraft.train.launching import launch


@contextmanager
def started_job(request: Request, pinned: Mapping[str, Any], settings: Any, *inputs: object) -> Iterator[Job[Any]]:
    """Join the run's processes, and hold its folder until the block ends. `inputs` are further paths that it reads."""
    fabric, source = launch(settings.device, settings.precision), request.source
    inputs += (source.data, source.labels, request.test, request.unlabelled, request.recipe, settings.encoder)
    with claimed_run(request.out, resume=request.resume, overwrite=request.overwrite, inputs=inputs) as run:
        yield Job(
            settings=settings,
            pinned=pinned,
            fabric=fabric,
            inference=Inference.on(fabric.device, settings.precision),
            run=run,
            budget=Budget(request.started + settings.time) if settings.time else None,
        )


def training_data(
    task: Task[Any], images: Images, unlabelled: ImageSet | None, most: int, seed: int
) -> TrainingData[Any]:
    """Return what may be learnt from, with at most `most` of the unlabelled images."""
    warn_of_conflicts(images.train.store, duplicate_groups(images.train.store, turned_too=False))
    for sentence in images.unscored:
        warn(sentence)
    labelled = [split.store for split in (images.train, *images.scored.values())]
    return TrainingData(
        train=images.train,
        folds=Folds(task.strata(images.train.labelled), images.groups),
        unlabelled=_new_images(unlabelled.subset(random_sample(len(unlabelled), most, seed)), labelled)
        if unlabelled and most
        else None,
        images_to_score=sum(map(len, images.scored.values())),
        has_validation_split="validation" in images.scored,
    )


def _new_images(images: ImageSet, labelled: list[PixelStore]) -> PixelStore | None:
    """Return the distinct images that are no copies of labelled ones: people often name one folder for both.

    The other frames of a labelled clip count as copies, since learning from them would flatter that clip's score.
    """
    without_labels = ImageSet.of(images.origin, images.items, [None] * len(images), images.skipped)
    store = build_store(without_labels, labelled[0].side, labelled[0].scale)
    own_groups, labelled_groups = np.split(duplicate_groups(store, *labelled), [len(store)])
    rows = np.sort(np.unique(own_groups, return_index=True)[1])
    clips = {clip_of(item) for own in labelled for item in own.images.items} - {""}
    is_of_labelled_clip = np.array([clip_of(item) in clips for item in store.images.items])
    rows = rows[~np.isin(own_groups[rows], labelled_groups) & ~is_of_labelled_clip[rows]]
    if not len(rows):
        labelled_ones = "of a labelled clip" if is_of_labelled_clip.all() else "among the labelled ones"
        warn(f"Every image in {images.origin} is {labelled_ones}, so there is nothing more to learn from.")
        return None
    return store.subset(rows)


def fair_part(model: FittedModel[Any, Any], held_out: Evaluation[Any] | None) -> Evaluation[Any] | None:
    """Return the held-out images that stand for new ones. Of those that `suggest` picked, only the random ones do."""
    entry = model.task_definition.entry
    if not held_out or Ability.SUGGEST not in entry.abilities:
        return held_out
    if held_out.at_random:
        say(f"The figures are from the {counted(len(held_out.at_random.labelled), 'image')} picked at random.")
    elif TYPICAL in ways_picked(entry.images(held_out.labelled).items):
        warn(
            f"No figure is stated, as it needs {LEAST_IMAGES} images picked at random. `regraft suggest` picks more, "
            "and `regraft label` has them under Random."
        )
    else:
        return held_out
    return held_out.at_random


def score_and_save(
    job: Job[Any], model: FittedModel[Any, Any], held_out: Evaluation[Any] | None, scored: Mapping[str, Any]
) -> Evaluation[Any] | None:
    """Give the model its scores and write it. Return the evaluation that is furthest from training."""

    def save() -> None:
        if run := job.run:
            on_first_process(lambda: model.write(run.path))

    if (alarm := model.task_definition.alarm) and model.operating_point:
        for text in alarm.shortfalls(model.operating_point):
            warn(text)
    evaluation = model.evaluation(scored["validation"]) if "validation" in scored else fair_part(model, held_out)
    model.validation = evaluation and evaluation.scores
    save()  # first, as scoring the test images may take long
    if "test" in scored:
        evaluation = model.evaluation(scored["test"])
        model.test = evaluation.scores
        save()
    return evaluation


def learnt_by(job: Job[Any], fitted: Fitted, class_weight: ClassWeight | None) -> Learnt | None:
    """Return what an update of this model will need, unless it cannot be updated or that would be too much."""
    if fitted.kept is None:
        return None
    (stores, features), held_out = fitted.kept, fitted.held_out
    answers = held_out.arrays() if held_out else {}
    if (size := stored_bytes(stores, [*features.values(), *answers.values()])) > limits.LEARNT_BYTES.most:
        warn(
            f"`regraft update` will not take this model: its features are {size / 1e9:.1f} GB, and a run keeps at most "
            f"{limits.LEARNT_BYTES.most / 1e9:g} GB."
        )
        return None
    if isinstance(class_weight, Mapping):
        class_weight = {label_text(cell_text(name)): float(weight) for name, weight in class_weight.items()}
    settings = {name: getattr(job.settings, name) for name in job.pinned if name not in FREE_TO_CHANGE}
    return Learnt(
        images=stand_ins(stores),
        side=stores[0].side,
        features=features,
        held_out=stores[0].images.rows_of(held_out.labelled.items if held_out else ()),
        answers=answers,
        choices={"settings": settings, "class_weight": class_weight},
    )
