"""Puts a prompt's encoded images into the spans of tokens that compute it."""

from collections.abc import Sequence

import numpy as np
import torch

from endstop.contract.request import Request
from endstop.images.processor import ImageProcessor
from endstop.worker.model.batch import SpanImages, TokenSpan
from endstop.worker.vision.tower import ImageFeatures


class EncodedImages:
    """A request keeps these to its end, since a preempted sequence computes its prompt again."""

    def __init__(
        self, request: Request, features: Sequence[ImageFeatures], processor: ImageProcessor
    ) -> None:
        self._pad, self._end = processor.pad_id, request.images[-1].end
        prompt = np.array(request.prompt[: self._end])
        self._positions = np.tile(np.arange(self._end), (3, 1))
        self._last_seen = np.arange(self._end)
        self._shift = 0
        self._images = []
        done = 0
        for image, (embeddings, columns) in zip(request.images, features, strict=True):
            start, end = image.start, image.end
            places = start + np.flatnonzero(prompt[start:end] == processor.token_id)
            if len(places) != len(embeddings):
                raise ValueError(f"{len(places)} placeholders for {len(embeddings)} embeddings")
            self._images.append((places, embeddings))
            if processor.longest_run > 1:
                self._last_seen[start:end] = end - 1
            if columns:
                self._positions[:, done:start] += self._shift
                row, column = np.divmod(np.arange(end - start), columns)
                self._positions[:, start:end] = np.stack((0 * row, row, column))
                self._positions[:, start:end] += start + self._shift
                # The text after an image goes on from the largest of its positions.
                self._shift, done = int(self._positions[:, end - 1].max()) + 1 - end, end

    def placed_in(self, span: TokenSpan) -> TokenSpan:
        start, end = span.start, span.start + len(span.tokens)
        if start >= self._end:
            return span._replace(rope_shift=self._shift)
        offsets, parts = [], []
        for places, embeddings in self._images:
            inside = slice(*np.searchsorted(places, (start, end)).tolist())
            offsets.append(places[inside] - start)
            parts.append(embeddings[inside])
        if not len(rows := np.concatenate(offsets)):
            return span._replace(rope_shift=int(self._positions[0, start]) - start)
        tokens, after = np.array(span.tokens), np.arange(self._end, end)
        tokens[rows] = self._pad  # Gemma 4's per-layer embeddings still read the token.
        shifted = np.tile(after + self._shift, (3, 1))
        positions = np.concatenate((self._positions[:, start:end], shifted), 1)
        last_seen = np.concatenate((self._last_seen[start:end], after))
        images = SpanImages(rows, torch.cat(parts), positions, last_seen)
        return span._replace(tokens=tokens.tolist(), images=images)
