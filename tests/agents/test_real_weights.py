"""Real models through a call, its result and an answer, with the defaults that users get."""

import json

import agents
import httpx
import openai
import pytest
from huggingface_hub import try_to_load_from_cache

from tests.agents.test_agents import ANTHROPIC_EXAMPLES, run_with_anthropics_api
from tests.api.caller import Caller, record, user
from tests.servers import serve
from tests.vocabularies import GRANITE

SMOL3 = "HuggingFaceTB/SmolLM3-3B"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def granite():
    with serve(GRANITE, "--cpu-threads", 1) as server:
        yield f"{server.url}/v1"


def test_granite_gives_the_label_that_it_scores_best_though_it_wants_neither(granite):
    options = {"choice": ["positive", "negative"], "field_report": True}
    body = {"messages": user("Sentiment of: I love it"), "structured_outputs": options}
    response = httpx.post(f"{granite}/chat/completions", json=body | {"temperature": 0}, timeout=60)
    [choice] = response.json()["choices"]
    assert choice["message"]["content"] == "positive"
    assert choice["fields"][0]["confidence"] > 0.99


@pytest.mark.parametrize("api", [agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel])
def test_granite_completes_an_agents_loop(granite, api):
    asked = []

    @agents.function_tool
    def get_tide(port: str) -> str:
        """The height of the tide at a port."""
        asked.append(port)
        return f"4.2 m at {port}"

    client = openai.AsyncOpenAI(base_url=granite, api_key="unused", max_retries=0)
    # The seed makes the test repeat. Sampling is otherwise as the model's own defaults say.
    settings = agents.ModelSettings(extra_body={"seed": 0})
    agent = agents.Agent(
        "Pilot", model=api(GRANITE, client), tools=[get_tide], model_settings=settings
    )
    untraced = agents.RunConfig(tracing_disabled=True)
    run = agents.Runner.run_sync(agent, "How high is the tide at Brest?", run_config=untraced)
    assert asked == ["Brest"]
    assert "4.2" in run.final_output


@pytest.mark.parametrize("example", ANTHROPIC_EXAMPLES)
def test_granite_completes_a_loop_through_anthropics_api_and_hits_the_cache(
    granite, example, tmp_path
):
    answer, turns = run_with_anthropics_api(example, granite, GRANITE, tmp_path)
    [(_, first_prompt), (cached, _)] = turns
    assert "4.2" in answer
    assert cached > first_prompt, "the first turn's prompt and its call are both reused"


@pytest.fixture(scope="module")
def smollm3():
    if not try_to_load_from_cache(SMOL3, "model-00002-of-00002.safetensors"):
        pytest.skip(f"takes minutes and 8 GB, and needs {SMOL3} in the hub's cache")
    with (
        serve(SMOL3, "--max-model-len", 1024, "--kv-cache-memory-bytes", "256MiB") as server,
        httpx.Client(base_url=server.url, timeout=None) as http,
    ):
        yield Caller(http)


@pytest.mark.parametrize("stream", [False, True])
def test_smollm3_calls_a_tool_after_a_thought_that_was_cut_short(smollm3, stream):
    function = {
        "name": "get_weather",
        "description": "Get the weather in a city.",
        "parameters": record(city={"type": "string"}),
    }
    # Under this system message the model thinks at length, and with its own it is brief.
    system = {"role": "system", "content": "You are a helpful assistant."}
    question = "What is the weather in Lisbon? Think first."
    choice = smollm3.choice(
        question,
        messages=[system, *user(question)],
        tools=[{"type": "function", "function": function}],
        thinking_token_budget=40,
        max_tokens=100,
        stream=stream,
    )
    [(name, arguments)] = choice["calls"]
    assert (name, json.loads(arguments), choice["text"]) == ("get_weather", {"city": "Lisbon"}, "")
    assert len(smollm3.tokens(choice["reasoning"])) == 40
