"""Fits a prompt and its reply into the context, and a request into the gateway's memory."""

from collections.abc import Sequence
from typing import Any

from endstop.contract.constraint import Plan
from endstop.contract.errors import BadRequest
from endstop.contract.request import TokenPrompt
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.encoder import Encoded
from endstop.gateway.prepare.long_texts import TOO_LONG
from endstop.gateway.prepare.params import RequestParams

MAX_LOGPROBS_HELD = 2**22
MAX_REPEATED_BYTES = 2**25
_BYTES_FOR_AN_ID = 32
COUNTED_EXCESS = 65_536
"""Tokenising stops this many tokens past the end of the context."""


def fit_context(
    params: RequestParams, prompt: list[int], param: str, options: GatewayOptions
) -> tuple[TokenPrompt, int]:
    """The prompt, truncated if the caller allows it, and the reply's `max_tokens`."""
    context, default = options.max_model_len, options.reply_limit
    budget, budget_param = params.max_tokens, params.max_tokens_param
    if budget == 0 and not (params.echo or params.max_tokens_is_ceiling):
        raise BadRequest(f"{budget_param} must be at least 1, unless echo is set.", budget_param)
    if not prompt:
        raise BadRequest("The prompt has no tokens.", param)

    least = _shortest_reply(params)
    if keep := kept_tokens(params, context):
        prompt = prompt[-keep:] if params.truncate_left else prompt[:keep]

    room = context - len(prompt)
    if room < min(1, least):
        about = "at least " * (room < -COUNTED_EXCESS)
        raise too_long(f"the prompt has {about}{len(prompt)}", context, param)
    if budget is None:
        default = min(default, params.default_max_tokens or default)
        budget = min(room, max(default, least))
    elif params.max_tokens_is_ceiling:
        budget = min(budget, room)
    elif budget > room:
        excess = f"the prompt has {len(prompt)} and {budget_param} is {budget}"
        raise too_long(excess, context, budget_param)
    if params.stops.min_tokens > budget:
        raise BadRequest(
            f"min_tokens is more than the {budget} tokens that the reply may have.", "min_tokens"
        )
    return tuple(prompt), budget


def kept_tokens(params: RequestParams, context: int) -> int | None:
    """The most tokens of a prompt that are kept. None means all of them."""
    keep = params.truncate_prompt_tokens
    return max(1, context - _shortest_reply(params)) if keep == -1 else keep


def _shortest_reply(params: RequestParams) -> int:
    """The room that a prompt must leave."""
    return max(1, params.stops.min_tokens) if params.max_tokens is None else params.max_tokens


def too_long(excess: str, context: int, param: str) -> BadRequest:
    # Clients look for "maximum context length" to decide to shorten a prompt.
    limit = f"This model's maximum context length is {context} tokens, reply included"
    return BadRequest(f"{limit}, but {excess}.", param, TOO_LONG)


def check_repeated_bytes(
    params: RequestParams, prompts: int, plan: Plan | None, options: Sequence[TokenPrompt]
) -> None:
    ids = params.listed_token_ids + sum(map(len, options))
    texts = len(params.structured_outputs.source or "") + len(plan.source if plan else "")
    if (prompts - 1) * (_BYTES_FOR_AN_ID * ids + texts) > MAX_REPEATED_BYTES:
        raise BadRequest(
            "Each prompt takes a copy of the grammar, source, logit_bias and stop_token_ids, and "
            f"together those are over {MAX_REPEATED_BYTES >> 20} MiB. Send fewer prompts at once.",
            "prompt",
        )


def fit_logprobs(params: RequestParams, prompts: Sequence[Encoded[Any]], stream: bool) -> list[int]:
    """Each prompt's `max_tokens`. A default one is lowered if its logprobs wouldn't fit."""
    budgets = [each.max_tokens for each in prompts]
    if params.logprobs is None:
        return budgets
    room = MAX_LOGPROBS_HELD // (params.n * (1 + params.logprobs))
    if params.score_prompt:
        room -= sum(len(each.prompt) for each in prompts)
    if room >= (0 if stream else sum(budgets)):
        return budgets
    most = room // len(prompts)
    if params.max_tokens is None and most >= max(params.stops.min_tokens, 1):
        return [min(budget, most) for budget in budgets]
    raise BadRequest(
        f"The reply could hold over {MAX_LOGPROBS_HELD} logprobs, counting each alternative for "
        "each token of each choice, echoed tokens included. Lower max_tokens, n or logprobs.",
        "logprobs",
    )
