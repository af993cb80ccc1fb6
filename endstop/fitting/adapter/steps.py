"""Plans an adapter's training: which rows each step has, as the tokens that serving produces."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

from endstop.batch.local_model import EngineModel
from endstop.batch.tasks import TaskPrompt
from endstop.contract.errors import BadRequest
from endstop.fitting.adapter.packing import TokenRow
from endstop.fitting.adapter.swapping import Swapper
from endstop.fitting.labels.targets import Target, Targets
from endstop.gateway.protocol.parsing import parse_body
from endstop.gateway.protocol.request_bodies import ChatBody

Steps = list[list[TokenRow]]
_LAST_EPOCHS = 2


@dataclass
class TrainingPlan:
    steps: Steps = field(default_factory=list)
    """These know nothing of the held-out rows."""
    last_steps: Steps = field(default_factory=list)
    """These teach the held-out rows, once they have been scored."""
    left_out: dict[int, str] = field(default_factory=dict)
    """Why a row is in no step, by its number."""


def schedule(rows: int, tokens: int) -> tuple[int, int]:
    """The number of epochs, and of rows in a step. With little data, more steps teach more."""
    if rows >= 2000:
        return 2, 8
    is_little = rows < 40 or tokens < 10_000
    return 6 if is_little else 4, 2 if rows < 150 else 4


async def plan_steps(
    model: EngineModel,
    prompt: TaskPrompt,
    checker: Targets,
    learnt: Sequence[Target],
    held_out: Sequence[Target],
) -> TrainingPlan:
    random, plan, plain = Random(0), TrainingPlan(), dict[int, TokenRow]()
    for target in (*learnt, *held_out):
        try:
            plain[target.row.number] = await token_row(model, prompt, target)
        except BadRequest as error:
            plan.left_out[target.row.number] = error.message
    learnt, held_out = ([t for t in some if t.row.number in plain] for some in (learnt, held_out))
    epochs, size = schedule(len(learnt), sum(len(plain[t.row.number]) for t in learnt))

    async def epoch_of(targets: Sequence[Target], swapper: Swapper | None) -> Steps:
        rows = {each.row.number: plain[each.row.number] for each in targets}
        swapped = [(swapper.swapped(each), each) for each in targets] if swapper else []
        changed = [row for row, target in swapped if row.texts != target.row.texts]
        for target in (await checker.check(changed)).targets:
            with suppress(BadRequest):
                rows[target.row.number] = await token_row(model, prompt, target)
        shuffled = random.sample(list(rows.values()), len(rows))
        return [shuffled[at : at + size] for at in range(0, len(shuffled), size)]

    # The first epoch of each stage has the rows as they are.
    swapper = Swapper(learnt, random)
    for epoch in range(epochs):
        plan.steps += await epoch_of(learnt, swapper if epoch else None)
    swapper = Swapper([*learnt, *held_out], random)
    for epoch in range(_LAST_EPOCHS):
        # As many old rows come with the new ones, so that the model doesn't forget them.
        replayed = random.sample(learnt, min(len(held_out), len(learnt)))
        plan.last_steps += await epoch_of([*held_out, *replayed], swapper if epoch else None)
    return plan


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
