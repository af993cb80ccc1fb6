"""Encoded images, kept on the host so that another question about one needs no tower."""

from collections import OrderedDict
from collections.abc import Callable, Container

from endstop.contract.request import PromptImage, Request
from endstop.worker.vision.tower import ImageFeatures

ImageKey = tuple[str, bytes]


def key_of(request: Request, image: PromptImage) -> ImageKey:
    """The salt is in the key, or a quick reply would show that another caller had sent an image."""
    return request.cache_salt, image.digest


class FeatureCache:
    def __init__(self, capacity: int) -> None:
        self._capacity, self.size = capacity, 0
        self._entries: OrderedDict[ImageKey, ImageFeatures] = OrderedDict()

    def __contains__(self, key: ImageKey) -> bool:
        return key in self._entries

    def add(self, key: ImageKey, features: ImageFeatures) -> None:
        self._entries[key] = features
        self.size += features.embeddings.nbytes

    def use(self, key: ImageKey) -> ImageFeatures:
        self._entries.move_to_end(key)
        return self._entries[key]

    def make_room(self, in_use: Callable[[], Container[ImageKey]]) -> bool:
        """Evict the least recently used. Return False if the images in use alone fill the cache."""
        if self.size >= self._capacity:
            kept = in_use()
            for key in [key for key in self._entries if key not in kept]:
                self.size -= self._entries.pop(key).embeddings.nbytes
                if self.size < self._capacity:
                    break
        return self.size < self._capacity
