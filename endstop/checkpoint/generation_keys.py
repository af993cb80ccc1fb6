"""The keys of a generation config that Endstop doesn't apply, and which of them to warn of."""

import json
import logging
from collections.abc import Mapping
from typing import Any

log = logging.getLogger("endstop")

NOT_APPLIED: dict[str, tuple[Any, ...]] = {
    # Old files hold every default, and transformers' default for max_length is 20.
    "max_length": (20,),
    "min_length": (0,),
    "min_new_tokens": (0,),
    "max_time": (),
    "exponential_decay_length_penalty": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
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
    "watermarking_config": (),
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
    "dola_layers": (),
    "assistant_ensemble_weight": (1,),
}
"""Each key that can change a reply, with its neutral values. Null is always neutral."""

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


def ignored_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that may change a reply. An unknown key is assumed to change it."""
    return {
        key: value
        for key, value in values.items()
        if key not in IRRELEVANT and value not in (None, *NOT_APPLIED.get(key, ()))
    }


def warn_of_ignored(ignored: Mapping[str, Any], context: int) -> None:
    shown = [
        f"{json.dumps(key):.80}: {json.dumps(value):.80}"
        for key, value in ignored.items()
        # A max_length of at least the context length has no effect.
        if not (key == "max_length" and isinstance(value, int) and value >= context)
    ]
    if shown:
        log.warning("These values in the generation config aren't applied: %s", ", ".join(shown))
