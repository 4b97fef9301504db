"""What each measure and network is called on a page, and how to read it."""

from collections.abc import Sequence

from regraft.report.figures import Figure, Line, line_chart

MEASURES = {
    "loss": ("Training loss", "It should fall. A low loss alone says nothing about transfer."),
    "probe_accuracy": ("Probe accuracy", "A linear head on the pooled features, scored on images left out of its fit."),
    "accuracy": ("Accuracy on the target", "If it falls while pretraining goes on, the encoder is specialising."),
    "spread": ("Feature spread", "Near 0, all images give the same features: the run has collapsed."),
    "rankme": ("RankMe", "How many directions the features use; at most the number of images. It falls in a collapse."),
    "redundancy": ("Redundancy R", "The mean correlation between channels. Lower: they say different things."),
    "discriminative_ratio": ("Discriminative ratio φ", "Distance between these classes over the spread within them."),
    "seen_discriminative_ratio": (
        "φ on the seen classes",
        "Past a threshold, near 2 in the paper, higher transfers worse.",
    ),
    "seen_redundancy": ("R on the seen classes", "The same, on the pretraining classes."),
    "mixtureness": ("Mixtureness Π", "Higher: the target's classes lie among the seen ones, not apart from them."),
    "mixtureness_k": ("k of Π", "How many neighbours Π counts. Compare Π only at the same k."),
    "semantic_overlap": (
        "Semantic overlap P",
        "Near 1, each target class looks like one seen class; near 0, like none.",
    ),
    "psi": ("ψ", "Distance between the target's classes over that between the seen ones. Higher is better."),
    "psi_limit": ("ψ(0), extrapolated", "ψ for an endless φ on the seen classes: a line through this run's snapshots."),
    "threshold": ("Threshold t", "Past it, a higher φ on the seen classes harms the target. As rough as ψ(0)."),
}

_NETWORK_NAMES = {
    "facebook/dinov2-small": "DINOv2-S",
    "facebook/dinov2-base": "DINOv2-B",
    "facebook/dinov2-large": "DINOv2-L",
    "google/siglip-base-patch16-224": "SigLIP-B",
    "mobilenetv3_large_100.ra_in1k": "MobileNetV3-L",
    "resnet18.a1_in1k": "ResNet-18",
    "resnet50.a1_in1k": "ResNet-50",
}


def curves(histories: Sequence[tuple[str, str | None, Sequence[dict[str, float]]]]) -> list[Figure]:
    """A chart over the epochs for each measure that the runs recorded. A run is a name, a colour and its rows."""
    figures = []
    for key, (title, reading) in MEASURES.items():
        lines = []
        for name, colour, history in histories:
            if (rows := [row for row in history if key in row]) and key != "mixtureness_k":
                intervals = [(row[f"{key}_low"], row[f"{key}_high"]) for row in rows if f"{key}_low" in row]
                lines.append(Line(name, [row["epoch"] for row in rows], [row[key] for row in rows], intervals, colour))
        if lines:
            figures.append(line_chart(title, lines, "epoch", reading, percent=key.endswith("accuracy")))
    return figures


def network_name(origin: str) -> str:
    return _NETWORK_NAMES.get(origin, origin)
