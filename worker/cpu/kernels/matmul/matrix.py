"""A packed matrix as the kernels see it. `packing.py` makes one."""

from endstop.worker.cpu.kernels.jit import record_type
from endstop.worker.cpu.kernels.tile import COLUMNS

FLOAT32, FLOAT16, BFLOAT16, BFLOAT16_DOT = -1, -2, -3, -4
"""The storage types of floats. `BFLOAT16_DOT` also rounds the inputs to bfloat16."""

MATRIX = record_type(
    "address storage inputs panels"
    " multiply"  # the address of `slabs.multiply_slab`
    " panel_words slab_words"  # from a panel to the next, and from a slab of inputs to the next
    " group span order bias"  # `order` and `bias` are addresses, or 0
    " input_bits summed"  # the bits of a staged integer, or 0; how many inputs an offset is for
    " chosen"  # the address of `panels` indices of the only panels to compute, or 0 for all
    " gated",
    "input_limit"  # the most that the sizes of a group's staged integers may add up to
    " slope cubic limit shift",  # the `Glu`, if it is gated
)
"""The storage type is a run-time field, so one compiled kernel serves every matrix."""


def padded(outputs: int) -> int:
    return -(-outputs // COLUMNS) * COLUMNS
