"""Serves /v1/responses: gathers the conversation, prepares the reply, and stores both."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from endstop.contract.errors import BadRequest, NotFound
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.generate.replies import Generation, Reply
from endstop.gateway.prepare.encoder import PromptSize
from endstop.gateway.prepare.long_texts import TOO_LONG
from endstop.gateway.protocol.image_parts import TOO_MANY_IMAGES
from endstop.gateway.protocol.messages import name_images
from endstop.gateway.protocol.offloading import offload, request_bytes
from endstop.gateway.protocol.reply_bodies import Json
from endstop.gateway.protocol.request_bodies import ChatBody
from endstop.gateway.responses.bodies import Item, ResponsesBody
from endstop.gateway.responses.input_items import (
    LOGPROBS,
    PageQuery,
    add_logprobs,
    is_made_id,
    page_of,
    with_ids,
)
from endstop.gateway.responses.reader import as_chat, body_for, count_body_for, stateless
from endstop.gateway.responses.store import ResponseStore
from endstop.gateway.responses.toolbox import Toolbox
from endstop.gateway.responses.truncation import shortened, within_bytes, within_count
from endstop.gateway.responses.writer import ResponseWriter, response_of

_ITEM_BYTES = 512
_TOO_MUCH = (TOO_LONG, TOO_MANY_IMAGES)


class Responses:
    """In each method, `owner` is the caller's API key."""

    def __init__(self, pipeline: Pipeline[Any]) -> None:
        self._chat_body = pipeline.encoder.chat_body
        self.body = body_for(self._chat_body)
        self.count_body = count_body_for(self.body)
        self._pipeline = pipeline
        self._store = ResponseStore(pipeline.options) if pipeline.options.store_responses else None

    async def create(self, body: ResponsesBody, owner: bytes) -> Reply:
        given, items, toolbox, chat = await self._gathered(body, owner)
        keep, truncates = None, body.truncation == "auto"
        if self._store and body.store:
            # A third of the share leaves room for this response beside the one before it.
            most = self._store.shares.bytes_each // 3 if truncates else None
            to_store = await offload(lambda: within_bytes(items, most))
            keep = partial(self._store.put, owner, items=to_store)
        generation, sent = await self._prepared(chat, truncates)
        places = await offload(lambda: _places_in_input(given, items, chat, sent))
        return Reply(generation, ResponseWriter(body, generation, toolbox, keep, places))

    async def measure(self, body: ResponsesBody, owner: bytes) -> PromptSize:
        """The size of the prompt that `create` would send. Nothing is generated or stored."""
        if not (body.input or body.instructions or body.previous_response_id):
            raise BadRequest("Give input, instructions or previous_response_id to count.", "input")
        *_, chat = await self._gathered(body, owner)
        if body.truncation == "auto":
            return await self._measure_truncated(chat)
        return await self._pipeline.measure_chat(chat)

    async def input_items(self, response_id: str, owner: bytes, query: PageQuery) -> Json:
        store = self._store_for("Listing a response's input", None)
        if (stored := await store.input_of(owner, response_id)) is None:
            raise NotFound(_missing("response", response_id))
        page = await offload(lambda: page_of(stored, response_id, query), _ITEM_BYTES * len(stored))
        if LOGPROBS in query.include:
            # Logprobs are stored only once, in the response that wrote the message.
            messages = [item for item in page["data"] if item["type"] == "message"]
            written = await _output_items(store, owner, (each["id"] for each in messages))
            for message in messages:
                add_logprobs(message, written.get(message["id"], {}))
        return page

    async def fetch(self, response_id: str, owner: bytes) -> tuple[Json, Json]:
        """The response, and the record of its stream."""
        found = await self._store_for("Fetching a response", None).with_stream(owner, response_id)
        if found is None:
            raise NotFound(_missing("response", response_id))
        return found

    async def delete(self, response_id: str, owner: bytes) -> Json:
        if not await self._store_for("Deleting a response", None).delete(owner, response_id):
            raise NotFound(_missing("response", response_id))
        return {"id": response_id, "object": "response", "deleted": True}

    async def _gathered(
        self, body: ResponsesBody, owner: bytes
    ) -> tuple[list[Item], list[Item], Toolbox, ChatBody]:
        """The request's own items, the whole conversation, its tools, and the chat they make."""
        earlier, given = await self._earlier(body, owner), await self._resolved(body.input, owner)
        items = [*earlier, *given]
        toolbox = await offload(lambda: Toolbox(body, items))
        if body.truncation == "auto":
            items = await offload(lambda: within_count(items))
        chat = await offload(lambda: as_chat(body, items, toolbox, self._chat_body))
        if self._chat_body is ChatBody:  # A sidecar forwards each part as it is.
            await offload(lambda: name_images(chat.messages, _image_params(given, items)))
        return given, items, toolbox, chat

    async def _earlier(self, body: ResponsesBody, owner: bytes) -> list[Item]:
        param, wanted = "previous_response_id", body.previous_response_id
        if not wanted:
            return []
        if (items := await self._store_for(param, param).conversation(owner, wanted)) is None:
            raise BadRequest(_missing("response", wanted), param, "previous_response_not_found")
        request_bytes.set(request_bytes.get() + _ITEM_BYTES * len(items))
        return await offload(lambda: list(map(Item.model_validate, with_ids(items, wanted))))

    async def _resolved(self, items: list[Item], owner: bytes) -> list[Item]:
        """Replaces each reference with the stored item that it names."""
        references = {index: item.id or "" for index, item in enumerate(items) if item.is_reference}
        if not references:
            return items
        param = f"input[{min(references)}]"
        store = self._store_for(f"The reference at {param}", param)
        if len(set(references.values())) < len(references):
            # A few bytes could otherwise stand for any number of copies of a long item.
            raise BadRequest("input refers to one item twice.", "input")
        known = await _output_items(store, owner, references.values())
        resolved = list(items)
        for index, item_id in references.items():
            if is_made_id(item_id):
                raise BadRequest(
                    f"{item_id[:100]!r} is an input item's id, and a reference must name an "
                    "output item. Send the item whole.",
                    f"input[{index}]",
                )
            if item_id not in known:
                raise NotFound(_missing("item", item_id), f"input[{index}]")
            resolved[index] = Item.model_validate(known[item_id])
        return resolved

    async def _prepared(self, chat: ChatBody, truncates: bool) -> tuple[Generation, ChatBody]:
        """Returns the generation and its chat, less the oldest messages if they had to go.

        An upstream refuses a prompt only once it is sent, so each attempt is started here.
        llama.cpp accepts any budget, so if none leaves room, the longest prompt that fits is used.
        """
        budget = chat.max_completion_tokens or chat.max_tokens or 0
        longest = None
        while True:
            shorter = shortened(chat) if truncates else None
            if not (shorter or longest):
                return await self._pipeline.prepare_chat(chat), chat
            try:
                generation = await self._pipeline.prepare_chat(chat)
                prompt = generation.requests[0].prompt
                room = await self._pipeline.encoder.room_after(prompt) if budget else None
                if room is None or room >= budget:
                    return await generation.started(), chat
                if room > 0:
                    longest = longest or (generation, chat)
            except BadRequest as error:
                if error.code not in _TOO_MUCH:
                    raise
            if shorter is None:
                assert longest
                return longest
            chat = shorter

    async def _measure_truncated(self, chat: ChatBody) -> PromptSize:
        """Makes the choice that `_prepared` makes, but sends no prompt to learn if it fits."""
        budget, longest = chat.max_completion_tokens or chat.max_tokens or 1, None
        while shorter := shortened(chat):
            try:
                size = await self._pipeline.measure_chat(chat)
            except BadRequest as error:
                if error.code not in _TOO_MUCH:
                    raise
            else:
                if _has_room(size, budget):
                    return size
                longest = longest or (size if _has_room(size, 1) else None)
            chat = shorter
        size = await self._pipeline.measure_chat(chat)
        return longest if longest and not _has_room(size, budget) else size

    def _store_for(self, subject: str, param: str | None) -> ResponseStore:
        if self._store is None:
            raise stateless(subject, param, "or start the server with --store-responses")
        return self._store


async def _output_items(store: ResponseStore, owner: bytes, ids: Iterable[str]) -> dict[str, Json]:
    """By id, the output items of each stored response that one of `ids` belongs to."""
    found = await store.responses(owner, list({*map(response_of, ids)}))
    return {item["id"]: item for each in found if each for item in each["output"]}


def _has_room(size: PromptSize, budget: int) -> bool:
    if size.room is None:
        raise BadRequest(
            "The upstream doesn't report its context length, so what truncation would drop is "
            'unknown. Count with truncation: "disabled".',
            "truncation",
            "unsupported_parameter",
        )
    return size.room >= budget and not size.refused


def _places_in_input(
    given: list[Item], items: list[Item], chat: ChatBody, sent: ChatBody
) -> list[int | None]:
    """For each user's or tool's message that was sent, the index of its item in `given`.

    `chat` was made from `items`, with one user or tool message for each user or tool item.
    """
    roles, index_of = ("user", "tool"), {id(item): index for index, item in enumerate(given)}
    quotable = (item for item in items if item.speaker in roles and not item.is_hosted)
    messages = (message for message in chat.messages if message.role in roles)
    places = {id(m): index_of.get(id(item)) for m, item in zip(messages, quotable, strict=True)}
    return [places.get(id(message)) for message in sent.messages]


def _image_params(given: list[Item], items: list[Item]) -> Iterator[str]:
    """The place of each image in `items`. One that wasn't `given` comes from a stored response."""
    index_of = {id(item): index for index, item in enumerate(given)}
    for item in items:
        index = index_of.get(id(item))
        for path in item.image_paths:
            yield "previous_response_id" if index is None else f"input[{index}].{path}"


def _missing(kind: str, wanted: str) -> str:
    """The same words cover every cause, so that no key learns of another's responses."""
    return (
        f"No {kind} {wanted[:100]!r} is stored for this API key. A response is stored when it "
        "ends, unless it has store: false or its client has left. It stays until it expires, "
        "is deleted, or makes way for newer ones."
    )
