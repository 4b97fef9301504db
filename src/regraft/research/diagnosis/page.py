"""The report of `diagnose`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from regraft.core.text import counted
from regraft.report.figures import COLD, MIXED, WARM, Figure, Line, line_chart, picture, scatter_chart
from regraft.report.measures import MEASURES, curves
from regraft.report.page import Section, Table, write_page
from regraft.research.diagnosis.profile import FeatureMap
from regraft.research.diagnosis.results import Diagnosis, Pictures


def write_diagnose_page(
    path: Path, diagnosis: Diagnosis, pictures: Sequence[Pictures], data: str, warnings: Sequence[str]
) -> None:
    colours = {result.encoder: colour for result, colour in zip(diagnosis.encoders, cycle(MIXED))}
    advice = "Without --cut and --head, regraft joins all of the encoder's stages, which is often better still."
    sections = [
        Section("What to run", advice, command=diagnosis.command),
        _stage_curves(diagnosis, colours),
        _ranking(diagnosis),
        _measures(diagnosis),
    ]
    if runs := [(each.encoder, colours[each.encoder], each.history) for each in diagnosis.encoders if each.history]:
        sections.append(Section("Over the epochs", "The pooled features of each snapshot of the run.", curves(runs)))
    named = list(zip(colours, pictures, strict=True))
    maps = [map_chart(name, each) for name, own in named for each in own.maps]
    reading = "t-SNE of the pooled features. Near points are alike; longer distances mean little."
    sections.append(Section("Maps of the features", reading, maps))
    if channels := [picture(image, caption, name) for name, own in named for caption, image in own.channels]:
        reading = "What excites each channel most. Textures and parts transfer; whole objects suggest specialisation."
        sections.append(Section("Channels", reading, pictures=channels))
    write_page(path, f"regraft diagnose: {data}", diagnosis.recommendation, sections, warnings)


def _stage_curves(diagnosis: Diagnosis, colours: dict[str, str]) -> Section:
    results = {(each.encoder, each.stage): each for each in diagnosis.ranking}
    by_stages = defaultdict(list)  # encoders with the same stages share a chart
    for encoder in diagnosis.encoders:
        own = [results[encoder.encoder, stage] for stage in encoder.stages]
        accuracies, intervals = [each.accuracy for each in own], [each.interval for each in own]
        by_stages[tuple(encoder.stages)].append(
            Line(encoder.encoder, encoder.stages, accuracies, intervals, colours[encoder.encoder])
        )
    span = min(each.interval[0] for each in diagnosis.ranking), max(each.interval[1] for each in diagnosis.ranking)
    return Section(
        f"{diagnosis.metric.capitalize()} by stage",
        "A linear head on each stage, with 95% intervals. Worse figures towards the end mean that the last layers have "
        "specialised to the pretraining task.",
        [line_chart("", lines, "stage", percent=diagnosis.metric_is_share, span=span) for lines in by_stages.values()],
    )


def ranking_table(diagnosis: Diagnosis) -> tuple[list[str], list[list[str]]]:
    header = ["Encoder", "Stage", "Error", diagnosis.metric.capitalize(), "95% interval", "LogME"]
    text = diagnosis.metric_text
    has_test, rows = diagnosis.ranking[0].test_accuracy is not None, []
    for each in diagnosis.ranking:
        held_out = [f"{each.error:.3f}", text(each.accuracy), " to ".join(map(text, each.interval))]
        rows.append([each.encoder, each.stage, *held_out, f"{each.logme:.3f}"] + [text(each.test_accuracy)] * has_test)
    return header + ["Test"] * has_test, rows


def _ranking(diagnosis: Diagnosis) -> Section:
    reading = (
        f"By the {diagnosis.protocol} protocol on {counted(diagnosis.images, 'image')}, ordered by held-out error, "
        "which is steadier than the metric. Where intervals overlap, the order is uncertain. LogME is a second "
        "opinion: the evidence for a linear model, higher being better."
    )
    return Section("Ranking", reading, table=Table(*ranking_table(diagnosis), text_columns=2))


def _measures(diagnosis: Diagnosis) -> Section:
    keys = [key for key in MEASURES if any(key in each.measures for each in diagnosis.encoders)]
    rows = [
        (
            MEASURES[key][0],
            *(f"{each.measures[key]:.4g}" if key in each.measures else "–" for each in diagnosis.encoders),
        )
        for key in keys
    ]
    reading = "Of each encoder's pooled features, on the target's images unless stated."
    if "mixtureness" not in keys:
        reading += " --seen adds the measures that need the pretraining classes."
    elif "threshold" not in keys:
        reading += (
            " The threshold t is not shown: it needs ψ(0), which can only be extrapolated from a supervised run's "
            "snapshots, and only if ψ falls steadily along them."
        )
    header = ("Measure", *(each.encoder for each in diagnosis.encoders))
    return Section("Why", reading, table=Table(header, rows), terms=[MEASURES[key] for key in keys])


def map_chart(encoder: str, drawn: FeatureMap) -> Figure:
    if 0 < drawn.seen < len(drawn.classes):
        reading = "Cold colours are seen classes, warm ones the target's. Mixed is good."
        return scatter_chart(f"{encoder}: seen and target", drawn.classes, COLD[: drawn.seen] + WARM, reading)
    if drawn.seen:
        reading = "Very tight clusters mean that the encoder has dropped what varies within a class."
        return scatter_chart(f"{encoder}: seen classes", drawn.classes, MIXED, reading)
    return scatter_chart(f"{encoder}: target classes", drawn.classes, MIXED, "Separate clusters are easy to learn.")
