"""The defaults that a model's generation config gives for fields that a request omits."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from endstop.checkpoint.hub import Checkpoint
from endstop.contract.errors import StartupError
from endstop.contract.request import Sampling

log = logging.getLogger("endstop")

FILE = "generation_config.json"

_Stop = Annotated[str, Field(min_length=1)]


class _ModelValues(BaseModel):
    """The keys that describe the model's tokens. They apply whatever --generation-config is."""

    eos_token_id: int | list[int] = []
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[list[int]] = []


class _SamplingValues(_ModelValues, allow_inf_nan=False):
    """The keys that are applied. An absent key gets a neutral value, not transformers' default."""

    do_sample: bool = True
    temperature: float = Field(default=Sampling.temperature, ge=0)
    top_p: float = Field(default=Sampling.top_p, gt=0, le=1)
    top_k: int = Field(default=Sampling.top_k, ge=-1)
    min_p: float = Field(default=Sampling.min_p, ge=0, le=1)
    repetition_penalty: float = Field(default=Sampling.repetition_penalty, gt=0)
    max_new_tokens: int | None = Field(default=None, gt=0)
    stop_strings: _Stop | list[_Stop] = []


_Values = TypeVar("_Values", bound=_ModelValues)

APPLIED = frozenset(_SamplingValues.model_fields)
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    # Old files hold every default, and transformers' default for max_length is 20.
    "max_length": (20,),
    "min_length": (0,),
    "min_new_tokens": (0,),
    "token_healing": (False,),
    "num_return_sequences": (1,),
    # Truncation and penalties
    "top_h": (1,),
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "sequence_bias": ([], {}),
    "guidance_scale": (1,),
    "remove_invalid_values": (False,),
    # Beam search, and other ways to decode
    "num_beams": (1,),
    "length_penalty": (1,),
    "early_stopping": (False,),
    "renormalize_logits": (False,),
    "num_beam_groups": (1,),
    "diversity_penalty": (0,),
    "constraints": ([],),
    "force_words_ids": ([],),
    "penalty_alpha": (0,),
    "assistant_ensemble_weight": (1,),
}
"""The values at which a key that isn't applied changes nothing. Null is neutral for every key."""

IRRELEVANT = frozenset({
    # The file itself
    "_commit_hash", "_from_model_config", "transformers_version",
    # Inputs that the tokenizer and the batch give here
    "bos_token_id", "pad_token_id", "decoder_start_token_id",
    # What `generate` returns
    "output_attentions", "output_hidden_states", "output_logits", "output_scores",
    "return_dict_in_generate",
    # Memory and speed
    "use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory",
    "prefill_chunk_size", "compile_config", "disable_compile", "continuous_batching_config",
    # Speculative decoding that keeps the model's distribution
    "use_mtp", "speculation_type", "is_assistant", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_early_exit",
    "assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
})  # fmt: skip


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: Sampling
    max_tokens: int | None
    eos: frozenset[int]
    stop_strings: tuple[str, ...] = ()
    ignored: Mapping[str, Any] = field(default_factory=dict)
    """The values that aren't applied here, although they may change transformers' replies."""


def read_generation_defaults(
    choice: str, model: Checkpoint, overrides: Mapping[str, Any] | None = None
) -> GenerationDefaults:
    """`choice` is --generation-config. The model's EOS and suppressed tokens always apply."""
    source = _chosen_source(choice, model)
    own = _read(_ModelValues, model)
    chosen = _read(_SamplingValues, source) if source else _SamplingValues()
    eos = token_ids(own.eos_token_id) | token_ids(chosen.eos_token_id)
    bad_words = own.bad_words_ids + chosen.bad_words_ids
    # Transformers never bans an EOS token, even if it is listed as a bad word.
    bad_tokens = {word[0] for word in bad_words if len(word) == 1} - eos
    merged = {
        "temperature": chosen.temperature if chosen.do_sample else 0.0,
        "suppress_tokens": {*own.suppress_tokens, *chosen.suppress_tokens, *bad_tokens},
        "begin_suppress_tokens": {*own.begin_suppress_tokens, *chosen.begin_suppress_tokens},
    }
    values = chosen.model_copy(update={**merged, **(overrides or {})})

    # An unknown key is assumed to change replies.
    ignored = {
        key: value
        for key, value in (source.read_json(FILE) if source else {}).items()
        if key not in APPLIED | IRRELEVANT and value not in (None, *NEUTRAL_VALUES.get(key, ()))
    }
    if phrases := [word for word in chosen.bad_words_ids if len(word) > 1]:
        ignored["bad_words_ids"] = phrases
    if values.max_new_tokens:  # Transformers then ignores max_length too.
        ignored.pop("max_length", None)
    sampling = Sampling(
        **values.model_dump(include={"temperature", "top_p", "min_p", "repetition_penalty"}),
        top_k=max(values.top_k, 0),
        suppress_tokens=frozenset(values.suppress_tokens),
        begin_suppress_tokens=frozenset(values.begin_suppress_tokens),
    )
    stops = [values.stop_strings] if isinstance(values.stop_strings, str) else values.stop_strings
    return GenerationDefaults(sampling, values.max_new_tokens, eos, tuple(stops), ignored)


def warn_of_ignored(ignored: Mapping[str, Any], context: int) -> None:
    shown = [
        f"{json.dumps(key):.80}: {json.dumps(value):.80}"
        for key, value in ignored.items()
        # A max_length of at least the context length has no effect.
        if not (key == "max_length" and isinstance(value, int) and value >= context)
    ]
    if shown:
        log.warning("These values in the generation config aren't applied: %s", ", ".join(shown))


def token_ids(value: int | list[int] | None) -> frozenset[int]:
    return frozenset([value] if isinstance(value, int) else value or ())


def _chosen_source(choice: str, model: Checkpoint) -> Checkpoint | None:
    if choice in ("auto", "vllm"):
        return model if choice == "auto" else None
    folder = Path(choice).expanduser()
    if not (folder / FILE).is_file():
        raise StartupError(f"--generation-config must be auto, vllm or a folder with a {FILE}.")
    return Checkpoint(choice, folder)


def _read(kind: type[_Values], checkpoint: Checkpoint) -> _Values:
    values = checkpoint.read_json(FILE)
    try:
        return kind.model_validate({key: values[key] for key in values if values[key] is not None})
    except ValidationError as invalid:
        error = invalid.errors()[0]
        place = checkpoint.folder / FILE if checkpoint.has(FILE) else checkpoint.name
        raise StartupError(f"{place}, {error['loc'][0]}: {error['msg']}.") from None
