"""The report of `fit`: how good the model is, what the user can do about it, and then how it was made."""

from collections.abc import Callable

from regraft.core.text import counted
from regraft.data.images.items import RANDOM, ways_picked
from regraft.networks.encoders.encoder import PIXELS
from regraft.networks.pooling import base_stage
from regraft.report.figures import Line, line_chart
from regraft.report.measures import curves, network_name
from regraft.report.page import Report, Section, Table
from regraft.tasks.whole_image.report import classification, label_sections, multilabel, regression
from regraft.tasks.whole_image.report.results import BranchSummary, Findings, FitResults

_MANY_DOUBTS = 0.05  # of the labels: from here, checking them gains more than anything else
_FINDINGS: dict[str, Callable[[FitResults], Findings]] = {
    "classification": classification.findings,
    "multilabel": multilabel.findings,
    "regression": regression.findings,
}


def fit_page(results: FitResults) -> Report:
    found = Findings("The accuracy of this model is unknown, as no image was held out.", [])
    if results.evaluation:
        found = _FINDINGS[results.task.entry.name](results)
    sections = [
        *found.sections,
        *label_sections.doubts(results),
        *label_sections.duplicates(results),
        *label_sections.learning_curve(results),
        *label_sections.saliency(results),
        _the_model(results),
        *_attempts(results),
        *_stages(results),
    ]
    if results.history:
        reading = (
            "The loss measures the mistakes during training, and should fall. The model is that of the last epoch."
        )
        sections.append(Section("Training", reading, curves([("", None, results.history)])))
    weakness = found.weakness or ("It made no mistake on these images." if results.evaluation else "")
    return Report(found.answer, sections, {}, found.certainty, weakness, _next_step(results, found))


def _next_step(results: FitResults, found: Findings) -> str:
    """Return the step that gains most for the least work."""
    if not results.evaluation:
        return "Label some new images, and score the model on them with regraft evaluate."
    if len(results.doubts) >= max(2, _MANY_DOUBTS * len(results.train)):
        return f"Check the {len(results.doubts):,} labels under Probable label mistakes, and fit again."
    if not found.weakness:
        return "Use it: regraft predict answers for new images. Check those that it calls unfamiliar yourself."
    if not (results.settings.time or results.history or results.settings.cut):
        return "Fit again with --time 10m --overwrite. It then tries larger networks, and needs no more labels."
    return f"Label more images, above all {found.needs}, and fit again."


def _the_model(results: FitResults) -> Section:
    if results.has_validation_split:
        held_out = "the validation split, which the model has not learnt from"
    elif results.history:
        held_out = "images that were kept out of training"
    else:
        held_out = "the training images, each answered by a model that was fitted without it"
    if not results.has_validation_split and RANDOM in ways_picked(results.train.images.items):
        held_out += ". Only those that were picked at random count"
    terms = [("What it is", _description(results)), ("Learnt from", counted(len(results.train), "labelled image"))]
    if results.validation:
        terms.append(("Held-out images", f"{results.validation}. These are {held_out}."))
    if results.test:
        terms.append(("Test images", f"{results.test}. They were scored once, at the end, and steered no choice."))
    if len(results.branches) > 1:
        shares = (f"{_branch_name(branch)}: {branch.weight:.0%}" for branch in results.branches)
        terms.append(("Each network's weight", "; ".join(shares)))
    return Section("The model", "run.json, beside this page, lists every setting.", terms=terms)


def _description(results: FitResults) -> str:
    head, first = results.head, results.branches[0]
    network = _branch_name(first) + (", without pretrained weights" if results.settings.scratch else "")
    if head == "patches":
        return f"A filter for each class, which looks for a small detail among the patches of {network}."
    if head == "finetune":
        retrained = "All of it was" if results.cut == PIXELS else f"The layers above {results.cut} were"
        return f"The network {network}. {retrained} trained on your images."
    read = "the pixels themselves" if results.cut == PIXELS else f"features from the layer {results.cut} of {network}"
    if results.history:
        return f"A small transformer network ({head}), trained on {read}."
    if len(first.stages) > 1 or len(results.branches) > 1:
        read = "features from " + ", and ".join(
            f"{counted(len(set(map(base_stage, branch.stages))), 'depth')} of {_branch_name(branch)}"
            for branch in results.branches
        )
    return f"A linear model on {read}."


def _branch_name(branch: BranchSummary) -> str:
    retrained = ", partly retrained on your images" if branch.is_adapted else ""
    looks = f", with {len(branch.views)} looks at each image" if len(branch.views) > 1 else ""
    return f"{network_name(branch.encoder)} at {branch.size} px{retrained}{looks}"


def _attempts(results: FitResults) -> list[Section]:
    if not results.attempts:
        advice = "This is the quick model. Add --time 10m, and fit also tries larger networks and other changes."
        return [] if results.history else [Section("Could it be better?", advice)]
    task = results.task
    rows = [
        (
            attempt.name[0].upper() + attempt.name[1:],
            attempt.outcome,
            "–" if attempt.seconds is None else f"{attempt.seconds:.0f}",
            "–" if attempt.score is None or not results.can_cross_validate else task.metric_text(attempt.score),
        )
        for attempt in results.attempts
    ]
    reading = (
        "Each row changes the best model so far. A change is kept if it brings the answers for held-out images closer "
        "to the truth. That is a finer measure than the figure shown, so the two can disagree. These figures "
        f"flatter a little, as the choices were made on them; those above do not. {results.outlook}"
    )
    table = Table(("Tried", "Outcome", "Seconds", f"Held-out {task.metric_name}"), rows, 2)
    return [Section("What was tried", reading, table=table)]


def _stages(results: FitResults) -> list[Section]:
    scored = {stage: (score.value, score.interval) for stage, score in results.stage_scores.items() if score.images}
    if len(scored) < 2 or not results.can_cross_validate:
        return []
    task, (values, intervals) = results.task, zip(*scored.values(), strict=True)
    line = Line("", list(scored), values, intervals)
    chart = line_chart("", [line], "layer, from shallow to deep", percent=task.metric_is_share)
    use = "combines several of them" if len(results.branches[0].stages) > 1 else f"cuts the network at {results.cut}"
    reading = (
        "A network sees an image in steps: edges and textures first, whole objects last. Its last layers are tuned to "
        "the images that it first learnt from, so an earlier one can suit yours better. This is the "
        f"{task.metric_name} from each layer alone, with bars for the 95% interval. The model {use}."
    )
    return [Section("Which depth of the network helps most?", reading, [chart])]
