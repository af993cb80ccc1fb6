"""A stored response's input items, through the OpenAI SDK, whose types judge every shape."""

import asyncio

import openai
import pytest
from openai.types.responses import ResponseItemList

from endstop.gateway.responses.input_items import IMAGE_URLS, LOGPROBS, PageQuery, page_of
from tests.api.caller import user
from tests.gateway.puppet import served
from tests.gateway.responses.test_input_tokens import strict_client
from tests.gateway.responses.test_responses import FUNCTIONS, ask
from tests.gateway.responses.test_store import either_store, gateways, redis_url  # noqa: F401
from tests.gateway.rig import Call, until
from tests.gateway.tools.test_tools import rig
from tests.gateway.wire import refusal

NAMESPACE = {"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "edit"}]}
RAN = {"stdout": "a", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
EVERY_KIND = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}], "id": "mine"},
    {"type": "additional_tools", "tools": [NAMESPACE, FUNCTIONS[0]]},
    {"type": "reasoning", "summary": "So."},
    {"type": "web_search_call", "id": "ws_1", "status": "completed"},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "Done"},
    {"type": "custom_tool_call", "call_id": "2", "name": "edit", "input": "x"},
    {"type": "custom_tool_call_output", "call_id": "2", "output": "Done"},
    {"type": "shell_call", "call_id": "3", "action": {"commands": ["ls"]}},
    {"type": "shell_call_output", "call_id": "3", "output": [RAN]},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    *user("Please"),
    {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}],
    },
    *user("Thanks"),
]


@pytest.fixture(scope="module")
def server():
    return rig("Hello", store_responses=True)


@pytest.fixture(scope="module")
def client(server):
    with served(server) as url:
        yield strict_client(url)


def listing(server, response_id, query=""):
    return server.send("GET", f"/v1/responses/{response_id}/input_items?{query}")


def test_every_kind_of_item_has_openais_shape_and_gives_the_same_prompt_again(server):
    first = ask(server, input=EVERY_KIND)
    prompt, page = server.request(first).prompt, listing(server, first.json()["id"], "order=asc")
    items = ResponseItemList.model_validate(page.json(), strict=True).data
    assert [item.type for item in items] == [
        *("message", "message", "additional_tools", "reasoning"),
        *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
        *("function_call", "function_call_output", "message", "message"),
        *("reasoning", "message", "message"),
    ]
    assert (items[1].id, items[5].output, items[12].content[0].text) == ("mine", "Done", "Hm.")
    assert server.request(ask(server, input=page.json()["data"])).prompt == prompt
    assert "Send the item whole" in refusal(ask(server, input=[{"id": items[0].id}]))["message"]


def test_the_sdk_pages_through_every_item_once_whatever_ids_they_came_with(client):
    texts, ids = [str(n) for n in range(45)], [None, "same", "", "long" * 1000, "a b&c/é"]
    given = [user(text)[0] | {"id": ids[n % 5]} for n, text in enumerate(texts)]
    response_id = client.create(input=given, instructions="Unlisted").id

    def listed(**query):
        return [item.content[0].text for item in client.input_items.list(response_id, **query)]

    assert listed() == listed(limit=100) == texts[::-1]
    assert listed(order="asc", limit=1) == texts
    page = client.input_items.list(response_id)
    assert (len(page.data), page.has_more) == (20, True)
    assert (page.first_id, page.last_id) == (page.data[0].id, page.data[-1].id)
    assert not client.input_items.list(response_id, limit=45).has_more
    assert listed(order="asc", after=page.data[2].id) == texts[-2:]
    assert listed(order="asc", after=page.first_id) == []


@either_store
def test_an_item_keeps_its_id_along_a_chain_and_on_any_gateway(gateways, shared):  # noqa: F811
    one = gateways(shared)
    two = gateways() if shared else one
    first = one().create(input="Apple")
    [apple] = two().input_items.list(first.id)
    second = two().create(input="Berry", previous_response_id=first.id)
    one().delete(first.id)
    *earlier, berry = one().input_items.list(second.id, order="asc", limit=2)
    assert [item.id for item in earlier] == [item.id for item in (apple, *first.output)]
    assert berry.content[0].text == "Berry"
    with pytest.raises(openai.NotFoundError):
        two().input_items.list(first.id)


def test_include_adds_an_earlier_replys_logprobs(server, client):
    first = client.create(input="Hi", top_logprobs=1)
    [said] = first.output
    edited = said.model_dump() | {"content": "Goodbye"}
    kept, changed = (client.create(input=[each, *user("And?")]).id for each in (said, edited))

    def logprobs(response_id, **query):
        return client.input_items.list(response_id, **query).data[-1].content[0].logprobs

    assert logprobs(kept, include=[LOGPROBS]) == said.content[0].logprobs != []
    assert logprobs(kept) is logprobs(changed, include=[LOGPROBS]) is None
    reply = listing(server, kept, f"include={LOGPROBS}&include=file_search_call.results&before=x")
    assert reply.headers["x-endstop-ignored"] == "before, file_search_call.results"


@pytest.mark.parametrize(("include", "url"), [([], None), ([IMAGE_URLS], "data:,")])
def test_an_images_url_is_listed_only_on_request(include, url):
    parts = [{"type": "input_image", "image_url": "data:,"}, {"type": "input_file", "file_id": "f"}]
    page = page_of(user(parts), "resp_1", PageQuery.read({"include[]": include}))
    image, file = ResponseItemList.model_validate(page, strict=True).data[0].content
    assert (image.image_url, file.file_id) == (url, "f")


@pytest.mark.parametrize("query", ["limit=0", "limit=101", "limit=2.5", "order=up", "after=msg_1"])
def test_a_wrong_query_is_refused_by_name(server, query):
    reply = listing(server, ask(server).json()["id"], query)
    assert refusal(reply)["param"] == query.partition("=")[0]


def test_a_response_is_listed_once_it_has_ended_and_only_by_a_server_that_stores():
    assert refusal(listing(rig(), "resp_1"))["code"] == "stored_state_unsupported"
    server = rig("Hello", store_responses=True)

    async def run():
        server.source.before_text = asyncio.Event()
        live = Call(server, {"input": "Hi", "stream": True}, path="/v1/responses")
        await until(lambda: b"response.created" in live.received)
        response_id = server.source.requests[0].group.replace("chatcmpl-", "resp_")
        path = f"/v1/responses/{response_id}/input_items"
        early = Call(server, None, "GET", path)
        assert await early.status() == 404 and b"stored when it ends" in early.received
        server.source.before_text.set()
        assert await live.status() == await Call(server, None, "GET", path).status() == 200

    asyncio.run(run())
