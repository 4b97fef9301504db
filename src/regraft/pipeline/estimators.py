"""`fit` and `predict` in the form of scikit-learn's estimators, for its pipelines, searches and `cross_val_score`."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from regraft.core.keywords import ClassWeight
from regraft.data.sources import Data
from regraft.pipeline.fit import fit
from regraft.tasks.fitted_model import readable_outputs


class Classifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier of images. Features are cached, so cross-validation extracts each image once.

    Its parameters are the keywords of `regraft.fit` with those names, and None leaves one at its default. `X` holds
    paths or images in memory. After `fit`, `model_` is the `regraft.Model`.

    >>> import regraft
    >>> from pathlib import Path
    >>> from sklearn.model_selection import cross_val_score
    >>> files = sorted(Path("photos/train").glob("*/*"))
    >>> cross_val_score(regraft.Classifier("model"), files, [file.parent.name for file in files], cv=2).tolist()
    [1.0, 1.0]
    """

    def __init__(
        self,
        encoder: str | None = None,
        *,
        cut: str | None = None,
        head: str | None = None,
        size: int | None = None,
        time: str | float | None = None,
        class_weight: ClassWeight | None = None,
        recipe: str | None = None,
        seed: int | None = None,
        device: str | None = None,
    ) -> None:
        self.encoder = encoder
        self.cut = cut
        self.head = head
        self.size = size
        self.time = time
        self.class_weight = class_weight
        self.recipe = recipe
        self.seed = seed
        self.device = device

    def fit(self, X: Data, y: Iterable[Any], groups: Iterable[object] | None = None) -> Self:
        # The model learns each class's place in `classes_`, so that labels of any type come back as they were given.
        self.classes_, places = np.unique(np.asarray(y).ravel(), return_inverse=True)
        keywords = self.get_params()
        if self.class_weight is not None and not isinstance(self.class_weight, str):
            weights = self.class_weight
            keywords["class_weight"] = {
                place: weights.get(name, 1.0) for place, name in enumerate(self.classes_.tolist())
            }
        self.model_ = fit(_images(X), places, task="classification", groups=groups, **keywords)
        return self

    def predict_proba(self, X: Data) -> np.ndarray:
        """Return the probability of each of `classes_` for each image."""
        check_is_fitted(self)
        return self.model_.probabilities(_images(X))

    def predict(self, X: Data) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


class Regressor(RegressorMixin, BaseEstimator):
    """A scikit-learn regressor of images. It is used as `regraft.Classifier` is.

    >>> import regraft
    >>> from pathlib import Path
    >>> files = sorted(Path("photos/train").glob("*/*"))
    >>> regraft.Regressor("model").fit(files, [len(file.parent.name) for file in files]).predict(files).shape
    (36,)
    """

    def __init__(
        self,
        encoder: str | None = None,
        *,
        cut: str | None = None,
        head: str | None = None,
        size: int | None = None,
        time: str | float | None = None,
        recipe: str | None = None,
        seed: int | None = None,
        device: str | None = None,
    ) -> None:
        self.encoder = encoder
        self.cut = cut
        self.head = head
        self.size = size
        self.time = time
        self.recipe = recipe
        self.seed = seed
        self.device = device

    def fit(self, X: Data, y: Iterable[float], groups: Iterable[object] | None = None) -> Self:
        self.model_ = fit(_images(X), np.asarray(y).ravel(), task="regression", groups=groups, **self.get_params())
        return self

    def predict(self, X: Data) -> np.ndarray:
        check_is_fitted(self)
        rows = self.model_.predict(_images(X))
        for row in rows:
            readable_outputs(row.file, row.error or {})
        return np.array([row.value for row in rows])


def _images(X: Data) -> Data:
    """Return a table of one column, as scikit-learn's column selectors pass paths on, as that column."""
    is_one_column = tuple(getattr(X, "shape", ()))[1:] == (1,)
    return np.asarray(X)[:, 0].tolist() if is_one_column else X
