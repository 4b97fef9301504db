"""`suggest` against random picks, and the accuracy that `fit` states after it against that on other images.

The pools are redrawn from each task's train/ and unlabelled/. Each of two rounds picks five images a class, and the
second is guided by the model of the first. It resumes from runs/.
"""

import csv
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import TASKS, accuracy, arguments, let_write_cache, over_seeds, pool, record, redrawn_split

import regraft

SEEDS, RANDOM_DRAWS = range(3), 2  # one draw of five labels a class is off by several points


def measure(task, seed):
    (files, labels), random = pool(task), np.random.default_rng(seed)
    train, unlabelled, scored = redrawn_split(task, labels, random)
    candidates, count = np.concatenate([train, unlabelled]), 5 * len(np.unique(labels))
    truth, rows, model, figures = dict(zip(files, labels, strict=True)), [], None, {}
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "picks.csv")
        for name in ("one round", "two rounds"):
            regraft.suggest(list(files[candidates]), count, model=model, out=table, overwrite=True, seed=seed)
            header, *new = csv.reader(table.read_text().splitlines())
            rows += [(Path(file).resolve(), truth[file], picked) for file, _, picked in new]
            with table.open("w", newline="") as file:
                csv.writer(file).writerows([header, *rows])
            let_write_cache(model := regraft.fit(table))
            true = regraft.evaluate(model, list(files[scored]), labels[scored]).accuracy
            figures |= {
                f"{name}: true": true,
                f"{name}: stated": model.validation.accuracy,
                f"{name}: interval holds": model.validation.interval[0] <= true <= model.validation.interval[1],
                f"{name}: from every pick": np.mean([row["label"] == row["truth"] for row in model.out_of_fold]),
            }
    draws = [random.permutation(candidates)[:count] for _ in range(RANDOM_DRAWS)]
    return figures | {"random picks": np.mean([accuracy(files, labels, rows, scored) for rows in draws])}


if __name__ == "__main__":
    tasks = arguments(__doc__).parse_args().data / "tasks"
    record("suggest", {n: over_seeds(partial(measure, tasks / n), SEEDS, f"runs/suggest/{n}") for n in TASKS})
