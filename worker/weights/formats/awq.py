"""AutoAWQ's GEMM layout.

qweight  int32 [inputs, outputs / 8]
qzeros   int32 [groups, outputs / 8]
scales   float [groups, outputs]

From its lowest bits up, a word holds the outputs 0, 2, 4, 6, 1, 3, 5 and 7.
"""

import torch

from endstop.worker.weights.formats.declared import Fields, QweightFormat, check_layout, unreadable
from endstop.worker.weights.formats.unpacking import StoredLayer, as_bytes, unpack
from endstop.worker.weights.matrix import Quantised

_LOW_NIBBLES = 0x0F0F0F0F


class Awq(QweightFormat):
    name = "4-bit AWQ"

    def __init__(self, fields: Fields) -> None:
        check_layout("AWQ", fields, ("version", "format", "checkpoint_format"), "gemm")
        if fields.get("backend") == "llm-awq":
            raise unreadable("is AWQ in the llm-awq layout")
        super().__init__("AWQ", fields, (4,))

    def read(self, layer: StoredLayer) -> Quantised:
        words = layer.matrix(".qweight", torch.int32)
        if len(words) % 2:
            raise layer.misfit(".qweight", words)
        zeros = unpack(layer.matrix(".qzeros", torch.int32), 4)
        zeros = zeros.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)
        scales = layer.scales(".scales")
        return layer.assemble("int4", _by_output(words), scales.T, zeros.T, self._schemes)


def _by_output(words: torch.Tensor) -> torch.Tensor:
    """Transpose the words to uint8 [outputs, inputs / 2], without unpacking them."""
    even, odd = words[0::2], words[1::2]
    # Each byte then has two inputs of one output: 0, 4, 1, 5 in `low` and 2, 6, 3, 7 in `high`.
    low = even & _LOW_NIBBLES | (odd & _LOW_NIBBLES) << 4
    high = even >> 4 & _LOW_NIBBLES | odd & ~_LOW_NIBBLES
    values = words.new_empty(words.shape[1], 8, len(even), dtype=torch.uint8)
    for half, outputs in ((low, (0, 4, 1, 5)), (high, (2, 6, 3, 7))):
        data = as_bytes(half.T)
        for place, output in enumerate(outputs):
            values[:, output] = data[:, place::4]
    return values.flatten(0, 1)
