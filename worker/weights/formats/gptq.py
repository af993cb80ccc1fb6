"""The layout of AutoGPTQ and GPTQModel.

qweight  int32 [inputs * bits / 32, outputs]
qzeros   int32 [groups, outputs * bits / 32]
scales   float [groups, outputs]
g_idx    int32 [inputs], which the oldest checkpoints lack
"""

import torch

from endstop.worker.weights.formats.declared import Fields, QweightFormat, check_layout, unreadable
from endstop.worker.weights.formats.unpacking import INTEGER_KINDS, StoredLayer, as_bytes, unpack
from endstop.worker.weights.matrix import Quantised

_ONES = {4: 0x11111111, 8: 0x01010101}


class Gptq(QweightFormat):
    def __init__(self, fields: Fields) -> None:
        if fields.get("is_marlin_format"):
            raise unreadable("is GPTQ in the marlin layout")
        layout = check_layout("GPTQ", fields, ("checkpoint_format", "format"), "gptq", "gptq_v2")
        self._zeros_are_less_one = layout == "gptq"
        super().__init__("GPTQ", fields, (4, 8))
        self.name = f"{self._schemes[0].bits}-bit GPTQ"

    def read(self, layer: StoredLayer) -> Quantised:
        words = layer.matrix(".qweight", torch.int32)
        zeros = layer.matrix(".qzeros", torch.int32)
        outputs = words.shape[1]
        schemes = [each for each in self._schemes if -(-outputs * each.bits // 32) == len(zeros.T)]
        if not schemes:
            raise layer.misfit(".qzeros", zeros)
        bits = schemes[0].bits
        if self._zeros_are_less_one:
            # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next one.
            zeros = zeros + _ONES[bits]
        scales, zeros = layer.scales(".scales").T, unpack(zeros, bits)[:, :outputs].T
        matrix = layer.assemble(INTEGER_KINDS[bits], as_bytes(words.T), scales, zeros, schemes)
        return layer.in_group_order(matrix, ".g_idx")
