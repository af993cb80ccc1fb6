"""Other servers' fields that we don't support. Ignoring them would give a wrong reply."""

import json
from collections.abc import Container, Mapping
from typing import Any

from endstop.contract.errors import BadRequest

# Each field, with the values besides null that have no effect and so are accepted.
REQUEST_FIELDS: dict[str, tuple[object, ...]] = {
    # OpenAI
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "audio": (),
    "modalities": (["text"],),
    "moderation": (),
    "reasoning_effort": (),
    "web_search_options": (),
    "best_of": (1,),
    "suffix": ("",),
    # vLLM
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "repetition_detection": (),
    "watermarking": (False,),
    "prompt_logprobs": (),
    "logprob_token_ids": ([],),
    "prompt_embeds": (),
    "chat_template": (),
    "documents": ([],),
    "include_reasoning": (True,),
    "thinking_token_budget": (-1,),
    "spaces_between_special_tokens": (True,),
    "return_tokens_as_token_ids": (False,),
    "return_token_ids": (False,),
    "return_token_offsets": (False,),
    "return_prompt_text": (False,),
    "stream_interval": (1,),
    "kv_transfer_params": ({},),
    "ec_transfer_params": ({},),
    "vllm_xargs": ({},),
    "guided_json_object": (False,),
    # The constraint and stop options of SGLang and llama.cpp
    "stop_regex": ([],),
    "no_stop_trim": (False,),
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
}
_MESSAGE_FIELDS: dict[str, tuple[object, ...]] = {
    "function_call": (),
    "audio": (),
}


def refuse_unsupported(fields: Mapping[str, Any], honoured: Container[str]) -> None:
    """`honoured` has the route's own fields, such as a chat's `tools`, which are not refused."""
    _refuse({name: fields[name] for name in fields if name not in honoured}, REQUEST_FIELDS, "")
    if isinstance(messages := fields.get("messages"), list):
        for index, message in enumerate(messages):
            if isinstance(message, dict):
                _refuse(message, _MESSAGE_FIELDS, f"messages[{index}].")


def _refuse(fields: Mapping[str, Any], table: Mapping[str, tuple[object, ...]], path: str) -> None:
    for name, value in fields.items():
        if name in table and value is not None and value not in table[name]:
            harmless = json.dumps(next(iter(table[name]), None))
            raise BadRequest(
                f"{path}{name} is not supported here. Leave it out, or set it to {harmless}.",
                path + name,
                "unsupported_parameter",
            )
