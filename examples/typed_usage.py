"""What a type checker knows of regraft. `make check` fails if it accepts one of the marked mistakes."""

from pathlib import Path
from typing import assert_type

import regraft


def classify(photos: Path) -> None:
    model = regraft.fit(photos, time="1m", out="model")
    assert_type(model, regraft.Model)
    assert_type(model.predict(photos)[0].label, str | None)
    assert_type(regraft.predict("model", photos)[0].confidence, float | None)
    assert_type(regraft.evaluate(regraft.load("model"), photos).accuracy, float)
    assert_type(regraft.suggest(photos, 10, model=model), list[str])
    assert_type(regraft.diagnose("resnet18.a1_in1k", photos, size=64).ranking[0].stage, str)
    assert_type(regraft.pretrain(photos, out="encoder", objective="byol"), Path)


def detect(scenes: Path) -> None:
    detector = regraft.fit(scenes, task="detection", epochs=1)
    assert_type(regraft.predict(detector, scenes)[0]["bbox"], list[float])
    assert_type(regraft.evaluate(detector, scenes).box_ap, float)


def mistakes(photos: Path) -> None:
    regraft.fit(photos, epoch=3)  # type: ignore[call-overload]
    regraft.fit(photos, epochs="3")  # type: ignore[call-overload]
    regraft.pretrain(photos, out="encoder", cut="layer2")  # type: ignore[call-arg]
    regraft.fitt(photos)  # type: ignore[attr-defined]
