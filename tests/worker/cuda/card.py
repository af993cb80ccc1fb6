"""A stand-in for a card under torch: the meta device, with memory, reads, streams and graphs."""

import gc
import weakref
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from endstop.worker import options
from endstop.worker.cuda.backend import TritonBackend

GIB = 2**30
# What torch reports as the total of an L4, the least of the cards that are sold as 24 GB.
CARD_24, H100 = int(21.95 * GIB), int(79.1 * GIB)
_CONTEXT_BYTES = GIB // 2
_ALLOCATOR_WASTE = 1.25  # of all but the weights
aten = torch.ops.aten


class Graph:
    def replay(self):
        """Its launches were tried as it was captured."""


class Card(TorchDispatchMode):
    """Inside its `with`, the Triton backend starts and steps. Every value on it reads as zero.

    It counts memory as torch's allocator would, which keeps the most that it has ever held.
    """

    def __init__(self, patch, total):
        super().__init__()
        self.total, self._sizes = total, {}
        self.held = self._floor = self._peak = self._most_held = 0
        self.capturing = False
        self.captures = []
        """The stream of each graph, and whether the collector could run while it was captured."""
        for name, stand_in in {
            "is_available": lambda: True,
            "get_device_capability": lambda _=None: (8, 0),
            "memory_reserved": self.reserved,
            "memory_allocated": lambda: self.held,
            "max_memory_allocated": lambda: self._most_held,
            "reset_peak_memory_stats": lambda: setattr(self, "_most_held", self.held),
            "mem_get_info": lambda _=None: (self.free(), self.total),
            "empty_cache": self.empty_cache,
            "synchronize": self._wait,
            "current_stream": object,
            "Stream": object,
            "stream": nullcontext,
            "graph_pool_handle": object,
            "CUDAGraph": Graph,
            "graph": self._capture,
        }.items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr(torch, "Generator", lambda _=None, real=torch.Generator: real())
        patch.setattr(TritonBackend, "device", torch.device("meta"))
        for defaults in (options.DEFAULT_MAX_NUM_SEQS, options.DEFAULT_MAX_NUM_BATCHED_TOKENS):
            patch.setitem(defaults, "meta", defaults["cuda"])
        # Transformers' outline of a model is on the meta device too, but takes none of the card.
        self._counting, read_weights = False, TritonBackend.read_weights

        def read_onto_the_card(backend, *args):
            self._counting = True
            read_weights(backend, *args)

        patch.setattr(TritonBackend, "read_weights", read_onto_the_card)

    def reserved(self):
        return self._floor + int((self._peak - self._floor) * _ALLOCATOR_WASTE)

    def free(self):
        return self.total - _CONTEXT_BYTES - self.reserved()

    def empty_cache(self):
        self._floor = self._peak = self.held

    @contextmanager
    def _capture(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        self.captures.append((stream, gc.isenabled()))
        self.capturing = True
        try:
            yield
        finally:
            self.capturing = False

    def _wait(self):
        if self.capturing:
            raise RuntimeError("operation not permitted when stream is capturing")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if args and getattr(args[0], "is_meta", False):
            if op in (aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default):
                return op(self._read(args[0]))
            if op is aten.addmm.dtype_out:  # Torch 2.11 has this for a card, but not for meta.
                return kwargs["out"]
            if op is aten.equal.default:
                return op(*map(self._read, args))
            if op.overloadpacket in (aten.to, aten._to_copy) and _names_the_host(args, kwargs):
                return op(self._read(args[0]), *args[1:], **kwargs)
        result = op(*args, **kwargs)
        for tensor in filter(torch.is_tensor, tree_leaves(result) if self._counting else ()):
            storage = tensor.untyped_storage()
            if tensor.is_meta and id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self.held += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage))
        self._peak, self._most_held = max(self._peak, self.held), max(self._most_held, self.held)
        return result

    def _read(self, tensor):
        self._wait()
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def _release(self, key):
        self.held -= self._sizes.pop(key)


def _names_the_host(args, kwargs):
    return any(each == torch.device("cpu") for each in (*args[1:], kwargs.get("device")))
