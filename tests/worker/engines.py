"""Small real models, and a way to run requests through the engine without a thread."""

from collections import defaultdict
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from uuid import uuid4

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from endstop.contract.errors import EndstopError
from endstop.contract.events import Delta, Finished, PromptScores
from endstop.contract.request import Request, Sampling, Stops
from endstop.contract.vocabulary import Vocabulary
from endstop.worker.loading import load
from endstop.worker.options import WorkerOptions
from endstop.worker.schedule.hybrid_cache import HybridCacheManager
from endstop.worker.schedule.pages import PagePool, SlotPool
from endstop.worker.step.request_table import RequestState

EOS = 256
BYTES = Vocabulary(
    (*(bytes([byte]) for byte in range(256)), b"</s>", b"<s>"),
    frozenset({256, 257}),
    frozenset({EOS}),
)

_TINY = {
    "vocab_size": 275,  # wider than the tokenizer's, and no multiple of a vector
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
    "bos_token_id": 257,
    "eos_token_id": EOS,
}


def tiny_config(model_type, **fields):
    return AutoConfig.for_model(model_type, **_TINY | fields)


def reference_class(config):
    wrapper = config.get_text_config() is not config
    return AutoModelForImageTextToText if wrapper else AutoModelForCausalLM


def save_random_model(folder, config, dtype=torch.float32):
    torch.manual_seed(0)
    model = reference_class(config).from_config(config)
    with torch.no_grad():
        # Fresh norms are all 1, biases 0 and attention flat, which would hide mistakes in each.
        for name, tensor in model.state_dict().items():
            tensor += torch.randn_like(tensor) * 0.12
            if name.endswith("A_log"):  # A fresh state forgets within a token or two.
                tensor.uniform_(-4, 0)
    model.to(dtype).save_pretrained(folder)
    return Path(folder)


@cache
def hub_model(name):
    """`make test-setup` has fetched its files."""
    return Path(hf_hub_download(name, "config.json")).parent


def core_for(folder, vocabulary=BYTES, **options):
    return loaded_for(folder, vocabulary, **options).core


def loaded_for(folder, vocabulary=BYTES, **options):
    # One thread, as tests run two at a time. test_kernels.py has the cases with several.
    options = {"device": "cpu", "cpu_threads": 1, "kv_cache_memory_bytes": 2**26} | options
    return load(folder, vocabulary, WorkerOptions(**options))


def empty_cache(core, pages):
    """Give an idle core a pool of this many pages, and nothing in its prefix cache."""
    cache = core.scheduler.cache
    cache.pool = PagePool(pages)
    if isinstance(cache, HybridCacheManager):
        cache.slots = SlotPool(cache.slots.size)


def greedy(prompt, max_tokens=8, **fields):
    request = Request(uuid4().hex, tuple(prompt), max_tokens, sampling=Sampling(temperature=0))
    return replace(request, **{"stops": Stops(ignore_eos=True), "logprobs": 3} | fields)


@dataclass
class Output:
    deltas: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    end: Finished = None

    @property
    def text(self):
        return "".join(self.deltas)


@dataclass
class Result:
    choices: dict = field(default_factory=lambda: defaultdict(Output))
    prompt_scores: tuple = None
    error: EndstopError = None

    def add(self, event):
        assert self.error is None
        if isinstance(event, EndstopError):
            self.error = event
        elif isinstance(event, PromptScores):
            self.prompt_scores = event.logprobs
        elif isinstance(event, Delta | Finished):
            choice = self.choices[event.choice]
            assert choice.end is None
            choice.tokens += event.tokens
            choice.logprobs += event.logprobs
            if isinstance(event, Delta):
                assert event.text
                choice.deltas.append(event.text)
            else:
                choice.end = event


def run(core, *requests, images=None):
    """Run requests, or their states, to their end, and check that all their memory came back."""
    states = [each if isinstance(each, RequestState) else RequestState(each) for each in requests]
    results = {state: Result() for state in states}
    for state in states:
        (images if state.request.images else core).add(state)
    while images and images._waiting:
        if not images.encode_next(lambda: None):
            wait(images._pixels.values())
    for _ in range(10_000):
        for state, event in core.step():
            results[state].add(event)
        if core.idle:
            break
    assert core.idle
    assert core.scheduler.cache.usage == 0
    return list(results.values())
