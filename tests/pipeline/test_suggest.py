"""After `suggest`, the figures come from the images that it picked at random."""

import csv

import numpy as np
import pytest
import torch
from helpers import TINY, save, striped_set

import regraft
from regraft.features.coverage import representatives


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Return a folder, and the label of each file in it."""
    folder, (images, labels) = tmp_path_factory.mktemp("pool"), striped_set(24, seed=4)
    return folder, {str(save(folder / f"{n}.png", images[n])): "abc"[label] for n, label in enumerate(labels)}


def test_rounds_are_pasted_together_and_only_their_random_picks_are_scored(pool, model_folder, tmp_path, caplog):
    (folder, truth), model, rows = pool, model_folder, []
    for _ in range(2):
        regraft.suggest(folder, 18, model=model, out=tmp_path / "next.csv", overwrite=True)
        header, *new = csv.reader((tmp_path / "next.csv").read_text().splitlines())
        assert [row[2] for row in new] == ["typical", "typical", "random"] * 6
        # The random picks of one class get the label of another, so that a figure from all picks would be higher.
        rows += [header, *([f, "a" if (way, truth[f]) == ("random", "b") else truth[f], way] for f, _, way in new)]
        (tmp_path / "labels.csv").write_text("".join(",".join(row) + "\n" for row in rows))
        model = regraft.fit(folder, tmp_path / "labels.csv", **TINY)
    drawn = {row[0] for row in rows if row[2] == "random"}
    is_right = {row["file"]: row["label"] == row["truth"] for row in model.out_of_fold}
    assert (len(is_right), model.validation.images) == (36, 12)
    assert model.validation.accuracy == np.mean([is_right[file] for file in drawn]) < np.mean([*is_right.values()])
    assert "images have a label" not in caplog.text

    small = tmp_path / "small"
    student = regraft.distill(model, folder, tmp_path / "labels.csv", out=small, epochs=1, holdout=0.6, **TINY)
    assert student.validation.images == sum(row["file"] in drawn for row in student.out_of_fold)


@pytest.mark.parametrize(("mark", "scored"), [("typical", None), ("yes", 12)])
def test_typical_picks_alone_give_no_figure_and_another_column_of_that_name_is_no_mark(pool, tmp_path, mark, scored):
    rows = [f"{file},{label},{mark}\n" for file, label in list(pool[1].items())[::6]]
    (tmp_path / "labels.csv").write_text("file,label,picked\n" + "".join(rows))
    scores = regraft.fit(pool[0], tmp_path / "labels.csv", **TINY).validation
    assert (scores and scores.images) == scored


def test_random_turns_draw_evenly_and_leave_the_others_as_they_were():
    vectors = torch.randn(60, 50, generator=torch.Generator().manual_seed(0))
    vectors[:40] += 2 * vectors[:4].sign().repeat(10, 1)  # four clusters, and twenty images that are in none
    picks = np.array([representatives(vectors, 3, None, lambda turn: turn == 2, seed) for seed in range(150)])
    assert (picks[:, :2] == representatives(vectors, 2)).all() and len(set(picks[:, 2])) > 45
    assert (picks[:, 2] >= 40).mean() == pytest.approx(20 / 58, abs=0.1)
