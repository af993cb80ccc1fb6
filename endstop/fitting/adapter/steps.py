"""Plans an adapter's training: which rows each step has, as the tokens that serving produces."""

from collections.abc import Sequence
from contextlib import suppress
from random import Random

from endstop.batch.local_model import EngineModel
from endstop.batch.tasks import TaskPrompt
from endstop.contract.errors import BadRequest
from endstop.fitting.adapter.packing import TokenRow
from endstop.fitting.adapter.swapping import Swapper
from endstop.fitting.labels.targets import Target, Targets
from endstop.gateway.protocol.parsing import parse_body
from endstop.gateway.protocol.request_bodies import ChatBody


def schedule(rows: int) -> tuple[int, int]:
    """The number of epochs, and of rows in a step. With few rows, more steps teach more."""
    if rows < 40:
        return 6, 2
    if rows < 150:
        return 4, 2
    if rows < 2000:
        return 4, 4
    return 2, 8


async def plan_steps(
    model: EngineModel, prompt: TaskPrompt, checker: Targets, targets: Sequence[Target]
) -> tuple[list[list[TokenRow]], dict[int, str]]:
    """Returns the steps, and why any row was left out, by its number."""
    random, left_out = Random(0), dict[int, str]()
    usable = dict[int, tuple[Target, TokenRow]]()
    for target in targets:
        try:
            usable[target.row.number] = target, await token_row(model, prompt, target)
        except BadRequest as error:
            left_out[target.row.number] = error.message
    swapper = Swapper([target for target, _ in usable.values()], random)
    (epochs, size), steps = schedule(len(usable)), list[list[TokenRow]]()
    for epoch in range(epochs):
        rows = {number: tokens for number, (_, tokens) in usable.items()}
        # The first epoch has the rows as they are.
        swapped = [swapper.swapped(target) for target, _ in usable.values() if epoch]
        changed = [row for row in swapped if row.texts != usable[row.number][0].row.texts]
        for target in (await checker.check(changed)).targets:
            with suppress(BadRequest):
                rows[target.row.number] = await token_row(model, prompt, target)
        shuffled = random.sample(list(rows.values()), len(rows))
        steps += (shuffled[at : at + size] for at in range(0, len(shuffled), size))
    return steps, left_out


async def token_row(model: EngineModel, prompt: TaskPrompt, target: Target) -> TokenRow:
    """The prompt is that of the very request that the gateway would give a worker."""
    body = prompt.body(dict(zip(prompt.prompt.columns, target.row.texts, strict=True)))
    [request] = (await model.pipeline.prepare_chat(parse_body(ChatBody, body))).requests
    [reply] = await model.pipeline.encoder.encode_options([target.reply])
    if thinking := request.thinking:
        # A task doesn't reason, so the worker closes any reasoning that the prompt has opened.
        reply = (thinking.header if thinking.opening else thinking.closing + thinking.gap) + reply
    # A reply ends by itself once nothing could follow it, and otherwise needs the end token.
    if prompt.schema is None or target.reply[-1] not in '}]"':
        reply += (min(model.pipeline.encoder.vocabulary.eos),)
    if len(reply) > request.max_tokens:
        raise BadRequest(
            f"The label has {len(reply)} tokens, and a reply has room for {request.max_tokens}."
        )
    assert isinstance(request.prompt, tuple)
    return TokenRow(request.prompt, reply)
