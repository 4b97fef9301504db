"""An encoder's features for scikit-learn's pipelines."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from regraft.core.errors import RegraftError, some
from regraft.core.settings import DEFAULT_ENCODER, EncoderSettings
from regraft.data.images.depth import DepthScale
from regraft.data.sources import Data, open_images
from regraft.data.store import PixelStore, build_store
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.runtime.inference import Inference


class Features(TransformerMixin, BaseEstimator):
    """A scikit-learn transformer from images to an encoder's features. Features are cached, so each is extracted once.

    Args:
        encoder: A timm or hub name, a folder that regraft wrote, or a checkpoint.
        stages: The stages whose mean features go side by side in a row. By default, every stage.
        size: The side of the square that images are resized to. By default, the encoder's own.
        device: Where to run the encoder.

    `transform` returns an array of (images, features), and raises `RegraftError` if an image cannot be read.

    >>> import regraft
    >>> regraft.Features(stages=["block9", "pooled"], size=56).fit_transform("photos/test").shape
    (18, 768)
    """

    def __init__(
        self,
        encoder: str = DEFAULT_ENCODER,
        stages: Sequence[str] | None = None,
        size: int | None = None,
        device: str = "auto",
    ) -> None:
        self.encoder, self.stages, self.size, self.device = encoder, stages, size, device

    def fit(self, X: Data, y: Any = None) -> Self:
        """Open the encoder. All that is learnt from the images is the scale of those with more than 8 bits."""
        self.encoder_ = open_encoder(EncoderSettings.from_layers({"encoder": self.encoder, "size": self.size}))
        self.stages_ = [self.stages] if isinstance(self.stages, str) else list(self.stages or self.encoder_.stages)
        for stage in self.stages_:
            self.encoder_.stages_through(stage)
        self.scale_ = self._store(X, None).scale
        return self

    def transform(self, X: Data) -> np.ndarray:
        check_is_fitted(self)
        extractor = FeatureExtractor(Inference.on(self.device))
        return np.hstack(extractor([Branch(self.encoder_, self.stages_)], self._store(X, self.scale_)))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self)
        return np.array([f"{s}_{i}" for s in self.stages_ for i in range(self.encoder_.shapes[s][0])], object)

    def _store(self, X: Data, scale: DepthScale | None) -> PixelStore:
        images = open_images(X)
        store = build_store(images, self.encoder_.spec.size, scale)
        if failures := store.images.skipped[len(images.skipped) :]:
            named = some(f"{file} ({reason})" for file, reason in failures)
            raise RegraftError(
                f"A pipeline needs a row for every image, and these cannot be read: {named}. Remove them."
            )
        return store
