"""The state that each layer keeps for a sequence: KV pages, a sliding window or a recurrent slot.

All pages are the same size and come from one pool. Layers with the same window form groups that
each fill a page, and a sequence has a page table for each group. So a sliding-window group can
give back its old pages, and the others can use them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from endstop.worker.schedule.pages import pages_for

NO_WINDOW = 2**31
UNSCALED = (1.0, 1.0)
LOGGED_TOKENS = 12
"""How many draft tokens a recurrent slot can log, and so the longest draft for such a model."""
# Each group costs the host a page table for each sequence, so it must save some memory.
_MOST_GROUPS = 12
_LEAST_SAVING = 0.01
_LONG_CONTEXT = 32_768


class KvShape(NamedTuple):
    kv_heads: int
    head_size: int
    window: int = NO_WINDOW


class DeltaShape(NamedTuple):
    """A gated delta net layer."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int

    @property
    def log_width(self) -> int:
        """One token's inputs to one value head: its query, key and value, then `b` and `a`."""
        return 2 * self.key_size + self.value_size + 2

    @property
    def log_rows(self) -> int:
        """The log holds the inputs that the convolution still needs, and then a draft's inputs."""
        return self.conv_width - 1 + LOGGED_TOKENS

    @property
    def slot_floats(self) -> int:
        state = self.key_size * self.value_size
        return self.value_heads * (state + self.log_rows * self.log_width)


@dataclass(frozen=True)
class StateLayout:
    kv: Mapping[int, KvShape]
    """Shapes by layer index. A layer that shares another's keys and values isn't listed."""
    groups: tuple[tuple[int, ...], ...]
    """Each group lists the layers that share a page."""
    recurrent: Mapping[int, DeltaShape]
    kv_owners: Mapping[int, int] = field(default_factory=dict)
    """Maps each attention layer to the layer whose KV cache it reads, which is usually itself."""
    kv_scales: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    """By layer: an FP8 KV cache holds the keys and the values divided by these. See `scales_of`."""

    @classmethod
    def of(cls, kv: Mapping[int, KvShape], recurrent: Mapping[int, DeltaShape]) -> "StateLayout":
        """Choose the page size that wastes least at long contexts, without making many groups."""
        sizes = {layer: shape.kv_heads * shape.head_size for layer, shape in kv.items()}
        kinds = [[n for n in kv if kv[n] == shape] for shape in dict.fromkeys(kv.values())]

        def with_page(room: int) -> "StateLayout":
            steps = ((layers, room // sizes[layers[0]]) for layers in kinds)
            groups = (tuple(ls[i : i + n]) for ls, n in steps for i in range(0, len(ls), n))
            return cls(kv, tuple(groups), recurrent)

        def cost(room: int) -> tuple[bool, float]:
            layout = with_page(room)
            groups, memory = len(layout.groups), room * layout.pages_needed(_LONG_CONTEXT, 1)
            return groups > _MOST_GROUPS, memory * (1 + _LEAST_SAVING * groups)

        rooms = {sizes[layers[0]] * n for layers in kinds for n in range(1, len(layers) + 1)}
        return with_page(min((room for room in rooms if room >= max(sizes.values())), key=cost))

    def scales_of(self, layer: int) -> tuple[float, float]:
        return self.kv_scales.get(layer, UNSCALED)

    @cached_property
    def windows(self) -> tuple[int, ...]:
        return tuple(self.kv[group[0]].window for group in self.groups)

    @property
    def slot_bytes(self) -> int:
        """The size of one recurrent slot, which is 0 if no layer is recurrent."""
        return 4 * sum(shape.slot_floats for shape in self.recurrent.values())

    def page_size(self, size_of: Callable[[KvShape], int]) -> int:
        """`size_of` gives one layer's share of a page, as a device lays it out."""
        return max(len(group) * size_of(self.kv[group[0]]) for group in self.groups)

    def locate(self, layer: int, size_of: Callable[[KvShape], int]) -> tuple[int, int]:
        """Return a layer's group, and where its share of a page starts."""
        group = next(index for index, layers in enumerate(self.groups) if layer in layers)
        return group, self.groups[group].index(layer) * size_of(self.kv[layer])

    def pages_needed(self, tokens: int, pass_tokens: int) -> int:
        """Return the most pages that a sequence holds at once, in passes of `pass_tokens`."""
        return sum(min(pages_for(tokens), pages_for(w + pass_tokens) + 1) for w in self.windows)
