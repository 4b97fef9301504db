"""How well each image fits some words, by SigLIP. It needs no label, so it can help before the first one."""

import re
import sys
import threading
from collections.abc import Callable, Generator, Sequence

import numpy as np
from scipy.special import softmax

from regraft.core.errors import RegraftError
from regraft.core.progress import printing_to, warn
from regraft.core.settings import FitSettings
from regraft.data.streaming import read_in_chunks
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor
from regraft.networks.encoders.encoder import POOLED
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.encoders.published import SIGLIP, published_file
from regraft.networks.encoders.text_tower import caption_embeddings
from regraft.networks.runtime.inference import Inference
from regraft.web.labelling.images import ImageFolder

_FIRST_IMAGES = 48  # that are read before anything is said
_GROWTH = 1.25  # there is news once this many times the images have been read
_SHARPNESS = 2.0  # logits for each standard deviation of a name's cosines


class Words:
    """Downloads SigLIP in a thread of its own, and then reads a few more images with each `step`.

    `on_news` is called when the download has ended, and whenever `is_read` has grown.
    """

    def __init__(self, folder: ImageFolder, order: np.ndarray, device: str, on_news: Callable[[], None]) -> None:
        self.is_read = np.zeros(len(folder), bool)
        self.is_finished = False
        self.failure = ""
        self._on_news = on_news
        self._vectors = np.zeros((len(folder), 0), np.float32)
        self._captions: dict[str, np.ndarray] = {}
        self._steps = self._read(folder, order, Inference.on(device))
        self._is_downloaded = False
        threading.Thread(target=self._download, name="regraft-label-download", daemon=True).start()

    def step(self) -> bool:
        """Read a few more images if that can be done now, and return whether it could."""
        if self.is_finished or not self._is_downloaded:
            return False
        with printing_to(sys.stderr):  # or a bar would flash up for every few images
            next(self._steps, None)
        return True

    def cosines(self, texts: Sequence[str]) -> np.ndarray:
        """Return (images, texts) cosines, which mean nothing for the images that have not been read."""
        if new := [text for text in texts if text not in self._captions]:
            captions = [f"a photo of {re.sub(r'[_.-]+', ' ', text)}" for text in new]
            self._captions |= dict(zip(new, caption_embeddings(captions).numpy(), strict=True))
        return self._vectors @ np.stack([self._captions[text] for text in texts]).T

    def probabilities(self, names: Sequence[str]) -> np.ndarray:
        """Return (images, names) probabilities, which are 0 for the images that have not been read.

        Some names lie near every image and others near none, so each name's cosines are standardised.
        """
        cosines = self.cosines(names)
        known = cosines[self.is_read]
        logits = _SHARPNESS * (cosines - known.mean(axis=0)) / (known.std(axis=0) + 1e-6)
        return softmax(logits, axis=1) * self.is_read[:, None]

    def close(self) -> None:
        self._steps.close()

    def _download(self) -> None:
        try:
            for file in ("tokenizer.json", "model.safetensors"):
                published_file(SIGLIP, file)
            self._is_downloaded = True
        except RegraftError:
            self.failure = f"Words cannot help, as {SIGLIP} could not be downloaded. Go online and start again."
            self.is_finished = True
            warn(self.failure)
        self._on_news()

    def _read(self, folder: ImageFolder, order: np.ndarray, inference: Inference) -> Generator[None, None, None]:
        branch = Branch(open_encoder(FitSettings(encoder=SIGLIP)), [POOLED])
        extractor, is_read, done = FeatureExtractor(inference, alone=True), self.is_read.copy(), 0
        self._vectors = np.zeros((len(folder), *branch.shapes[0]), np.float32)
        chunk_size = inference.workers * inference.batch_size(branch.size)
        for chunk in read_in_chunks(folder.images.subset(order), branch.size, folder.scale, chunk_size):
            images = order[done : done + len(chunk.names)][[error is None for error in chunk.errors]]
            done += len(chunk.names)
            if len(images):
                (features,) = extractor([branch], chunk.readable)
                self._vectors[images] = features / np.linalg.norm(features, axis=1, keepdims=True)
                is_read[images] = True
            if done == len(order) or is_read.sum() >= max(_FIRST_IMAGES, _GROWTH * self.is_read.sum()):
                self.is_read, self.is_finished = is_read.copy(), done == len(order)
                self._on_news()
            yield
