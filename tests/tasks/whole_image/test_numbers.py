"""A number for each image."""

import numpy as np
import pytest
import torch
from helpers import TINY, measured_set, write_labelled
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import regraft
from regraft import RegraftError
from regraft.tasks.entry import LabelledData
from regraft.tasks.whole_image.regression import ConformalInterval, Encoding, Regression


@pytest.fixture(scope="module")
def regressor():
    return regraft.fit(*measured_set(80), precision="float32", **TINY)


def numbers_read(data, labels=None):
    images = Regression.entry.labels.for_training(Regression.entry.read(LabelledData(data, labels))["train"])
    return list(map(float, images.class_names()))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "-1", "2e3"], [1.5, -1, 2000]),
        (["1,5", "−2,25", "3"], [1.5, -2.25, 3]),
        (["1.234,5", "1 000,25", "7"], [1234.5, 1000.25, 7]),
        (["1,234.5", " 8 ", "+2"], [1234.5, 8, 2]),
        (["１２．５", "3"], [12.5, 3]),
        (["1", "NaN", "", "n/a", "3"], [1, 3]),
    ],
)
def test_numbers_are_read_as_people_write_them(tmp_path, cells, expected):
    assert numbers_read(write_labelled(tmp_path, measured_set(len(cells))[0], cells)) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "12 kg", "3"], r"1\.png has the label '12 kg', which is not a number"),
        (["1", "inf", "3"], "'inf', which is not a number"),
        (["1,500", "2", "3"], "could be 1500 or 1.5"),
        (["4", "4.0", "4"], "Every image .* has the value 4"),
    ],
)
def test_what_is_no_number_is_named(tmp_path, cells, message):
    with pytest.raises(RegraftError, match=message):
        numbers_read(write_labelled(tmp_path, measured_set(3)[0], cells))


def test_a_spreadsheets_total_does_not_flatter_the_model_against_the_mean(tmp_path):
    images, values = measured_set(12)
    with (write_labelled(tmp_path, images, values) / "labels.csv").open("a") as table:
        table.write(f"Total,{sum(values)}\n")
    scores = regraft.fit(tmp_path, cut="pixels", size=8).validation
    assert scores.baseline_error == pytest.approx(np.abs(values - np.mean(values)).mean())


def test_minus_one_is_a_number_like_the_others():
    assert numbers_read(measured_set(3)[0], np.array([-1, 0, 1])) == [-1, 0, 1]


def test_fractions_are_numbers_unasked_and_are_learnt(regressor):
    images, truth = measured_set(60, seed=1)
    rows, scores = regressor.predict(images), regraft.evaluate(regressor, images, truth)
    values = [row.value for row in rows]
    assert (regressor.task, regressor.classes) == ("regression", ())
    assert scores.mean_absolute_error == pytest.approx(metrics.mean_absolute_error(truth, values))
    assert scores.r2 == pytest.approx(metrics.r2_score(truth, values))
    assert scores.coverage == np.mean([row.low <= own <= row.high for row, own in zip(rows, truth, strict=True)])
    assert (scores.r2 > 0.9, scores.coverage > 0.75, scores.caveats()) == (True, True, [])


def test_labels_that_the_images_do_not_show_are_said_to_be_so():
    model = regraft.fit(measured_set(40)[0], measured_set(40, seed=5)[1], **TINY)
    assert "no better than the mean" in model.validation.caveats()[0]


def test_a_number_has_no_probabilities(regressor):
    with pytest.raises(RegraftError, match="A regressor gives no probabilities"):
        regressor.probabilities(measured_set(1)[0])


@pytest.mark.parametrize("spread", [lambda s: 0.3 + s / 4, lambda s: 1.2 - (s - 2).abs() / 3], ids=["rising", "humped"])
def test_intervals_hold_nine_in_ten_in_each_third_of_the_range(spread):
    random, calibration = torch.Generator().manual_seed(0), ConformalInterval(Encoding("none", 0, 0, 1, False))
    scores = torch.rand(6000, 1, generator=random).sort(dim=0).values * 4
    truth, inside = scores + spread(scores) * torch.randn(6000, 1, generator=random), []
    for start in range(40):
        # A head's own choices make its out-of-fold errors about a twentieth smaller than those on new images.
        calibration.fit(scores[start::40], truth.lerp(scores, 0.05)[start::40])
        answers = calibration(scores)
        inside.append((answers["low"] <= truth[:, 0]) & (truth[:, 0] <= answers["high"]))
    thirds = torch.stack(inside).float().view(40, 3, -1).mean(dim=(0, 2))
    assert 0.88 < thirds.mean() < 0.92 and thirds.min() > 0.85


def test_an_interval_that_was_stored_as_a_line_is_that_line():
    calibration = ConformalInterval(Encoding("none", 0, 0, 1, is_non_negative=False))
    calibration.load_state_dict({"line": torch.tensor([1.0, 0.5, 0.25])})
    assert calibration(torch.tensor([[-4.0], [0.0], [100.0]]))["high"].tolist() == [-3.75, 1, 151]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 10**6), min_size=2, unique=True), st.sampled_from(["none", "sqrt", "log"]))
def test_an_encoding_is_undone_exactly(values, transform):
    values = torch.tensor(values, dtype=torch.float64)
    encoding = Encoding.of(values, transform)
    torch.testing.assert_close(encoding.decode(encoding.encode(values)), values, atol=1e-6, rtol=1e-9)
