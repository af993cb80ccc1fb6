"""Stored responses, through the OpenAI SDK, on gateways that share a real Redis or have none."""

import json
import time
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest
import redis

from tests.api.caller import user
from tests.gateway.puppet import serving
from tests.gateway.responses.test_responses import ask
from tests.gateway.tools.test_tools import rig
from tests.gateway.wire import refusal
from tests.processes import free_port, wait_until
from tests.redis_server import redis_server

FIXTURE = Path(__file__).with_name("stored_v1.json")


def echo(prompt):
    """A reply that shows what the model was given."""
    words = ("Apple", "Berry", "Cherry", "Rule", "Seen")
    return f"Hm.\n</think>\n\nSeen {[prompt.count(word) for word in words]}"


@pytest.fixture(scope="module")
def redis_url():
    with redis_server() as server:
        yield server.url


@pytest.fixture
def gateways(redis_url):
    """Starts one, and gives a function from an API key to its client."""
    with ExitStack() as stack:

        def start(shared=True, **options):
            options = {"redis": redis_url if shared else None, "api_key": ("a", "b")} | options
            url = stack.enter_context(serving(echo, store_responses=True, **options))
            return lambda key="a": openai.OpenAI(base_url=url, api_key=key, max_retries=0).responses

        yield start


either_store = pytest.mark.parametrize("shared", [False, True], ids=["memory", "redis"])


@either_store
def test_a_conversation_goes_on_by_its_id_or_by_references_on_any_gateway(gateways, shared):
    one = gateways(shared)
    two = gateways() if shared else one
    first = one().create(input="Apple", instructions="Rule")
    *_, last = two().create(input="Berry", previous_response_id=first.id, stream=True)
    assert last.response.output_text == "Seen [1, 1, 0, 0, 1]"
    assert one().retrieve(last.response.id) == last.response
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    referring = two().create(input=[*user("Cherry"), *references, *user("Cherry")])
    assert referring.output_text == "Seen [0, 0, 2, 0, 1]"

    two().delete(first.id)
    with pytest.raises(openai.NotFoundError):
        one().retrieve(first.id)
    third = one().create(input="Cherry", previous_response_id=last.response.id)
    assert third.output_text == "Seen [1, 1, 1, 0, 2]"


@either_store
def test_no_key_reaches_anothers_and_nothing_is_kept_unasked(gateways, shared):
    client = gateways(shared)
    kept, unkept = (client().create(input="Apple", store=store) for store in (True, False))
    assert (kept.store, unkept.store) == (True, False)
    for key, response in (("b", kept), ("a", unkept)):
        for attempt in (
            lambda: client(key).retrieve(response.id),  # noqa: B023
            lambda: client(key).delete(response.id),  # noqa: B023
            lambda: client(key).input_items.list(response.id),  # noqa: B023
            lambda: client(key).input_tokens.count(previous_response_id=response.id),  # noqa: B023
            lambda: client(key).create(input=[{"id": response.output[0].id}]),  # noqa: B023
            lambda: client(key).create(input="Hi", previous_response_id=response.id),  # noqa: B023
        ):
            with pytest.raises(openai.APIStatusError, match="is stored for this API key"):
                attempt()
    assert client().retrieve(kept.id) == kept


@either_store
def test_the_store_is_bounded_in_bytes_and_in_time(gateways, shared):
    def is_kept(client, response):
        try:
            return bool(client().retrieve(response.id))
        except openai.NotFoundError:
            return False

    small = gateways(shared, stored_response_bytes=12_000)
    responses = [small().create(input="Apple " * 100) for _ in range(5)]
    assert [is_kept(small, each) for each in responses[::4]] == [False, True]
    assert small().create(input="Apple " * 1200).store is False
    brief = gateways(shared, stored_response_ttl=0.05)
    response = brief().create(input="Apple")
    time.sleep(0.06)
    wait_until(lambda: not is_kept(brief, response))


@either_store
def test_no_key_pushes_out_anothers_responses(gateways, shared):
    client = gateways(shared, named_api_key=("team=c",), stored_response_bytes=90_000)
    kept = [client(key).create(input="Apple") for key in "ac"]
    metadata = {str(n): "é" * 512 for n in range(16)}
    flood = [client("b").create(input="Berry", metadata=metadata) for _ in range(6)]
    assert client("b").retrieve(flood[-1].id).metadata == metadata
    with pytest.raises(openai.NotFoundError):
        client("b").retrieve(flood[-2].id)
    assert [client(key).retrieve(each.id) for key, each in zip("ac", kept, strict=True)] == kept


def test_entries_of_version_1_open_and_those_of_a_later_one_are_not_misread(gateways, redis_url):
    stored, client = json.loads(FIXTURE.read_bytes()), gateways()
    with redis.Redis.from_url(redis_url) as database:
        database.mset({key: json.dumps(entry) for key, entry in stored["entries"].items()})
        assert client().retrieve(stored["id"]).output_text == "Seen [1, 0, 0, 0, 0]"
        again = client().create(input="Berry", previous_response_id=stored["id"])
        assert again.output_text == "Seen [1, 1, 0, 0, 1]"
        [item] = client().input_items.list(stored["id"])
        assert (item.type, item.role, item.content[0].text) == ("message", "user", "Apple")
        assert client().input_items.list(again.id, order="asc").data[0] == item
        *_, last = client().retrieve(stored["id"], stream=True)
        assert last.response == client().retrieve(stored["id"])
        database.mset(dict.fromkeys(stored["entries"], '{"version": 2}'))
    with pytest.raises(openai.InternalServerError, match="later release"):
        client().retrieve(stored["id"])


def test_without_its_redis_a_reply_still_comes_and_says_that_it_is_not_stored():
    server = rig("Hi", store_responses=True, redis=f"redis://127.0.0.1:{free_port()}")
    assert ask(server).json()["store"] is False
    assert refusal(ask(server, previous_response_id="resp_1"), 503)
