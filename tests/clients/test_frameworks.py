"""Each gives the object, and at a tight budget never takes a closed or cut one for whole."""

import asyncio

import agents
import instructor
import openai
import pytest
from instructor.core import IncompleteOutputException, InstructorRetryException
from langchain_openai import ChatOpenAI
from pydantic_ai import Agent, NativeOutput, UnexpectedModelBehavior
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.clients.conftest import ENDLESS_NAME, MESSAGES, TEXT, TIGHT, Person


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA"])
def test_instructor(smol, tiny, mode):
    def create(server, **fields):
        client = instructor.from_openai(openai.OpenAI(**server.address), mode=instructor.Mode[mode])
        return client.chat.completions.create(
            **server.greedy, messages=list(MESSAGES), response_model=Person, max_retries=1, **fields
        )

    assert isinstance(create(smol), Person)
    with pytest.raises((IncompleteOutputException, InstructorRetryException), match="max_tokens"):
        create(tiny, max_tokens=TIGHT, **ENDLESS_NAME)


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_structured_output(smol, tiny, method):
    def structured(server, **fields):
        llm = ChatOpenAI(**server.address, **server.greedy, **fields)
        return llm.with_structured_output(Person, method=method)

    assert isinstance(structured(smol).invoke(TEXT), Person)
    assert isinstance(list(structured(smol).stream(TEXT))[-1], Person)
    tight = structured(tiny, max_tokens=TIGHT, **ENDLESS_NAME)
    if method == "json_schema":
        with pytest.raises(openai.LengthFinishReasonError):
            tight.invoke(TEXT)
    else:
        assert tight.invoke(TEXT) is None
    with pytest.raises(openai.OpenAIError, match=r"length limit was reached|cut short"):
        list(tight.stream(TEXT))


def test_langchain_tools(smol, tiny):
    def bound(server, **fields):
        llm = ChatOpenAI(**server.address, **server.greedy, **fields)
        return llm.bind_tools([Person], tool_choice="Person")

    first, *rest = bound(smol).stream(TEXT)
    [call] = sum(rest, first).tool_calls
    assert Person(**call["args"]) == Person(**bound(smol).invoke(TEXT).tool_calls[0]["args"])
    tight = bound(tiny, max_tokens=TIGHT, **ENDLESS_NAME)
    assert tight.invoke(TEXT).tool_calls == []
    with pytest.raises(openai.APIError, match="cut short"):
        list(tight.stream(TEXT))


@pytest.mark.parametrize("api", [OpenAIChatModel, OpenAIResponsesModel])
@pytest.mark.parametrize("output", [Person, NativeOutput(Person)], ids=["tool", "native"])
def test_pydantic_ai(smol, tiny, api, output):
    def run(server, **settings):
        provider = OpenAIProvider(**server.address)
        model = api(server.model, provider=provider, profile={"supports_json_schema_output": 1})
        settings |= {"temperature": 0, "parallel_tool_calls": False}
        return Agent(model, output_type=output, model_settings=settings, retries=0).run_sync(TEXT)

    assert isinstance(run(smol).output, Person)
    with pytest.raises(UnexpectedModelBehavior):
        run(tiny, max_tokens=TIGHT, extra_body=ENDLESS_NAME)


@pytest.mark.parametrize("api", [agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel])
def test_agents_sdk(smol, tiny, api):
    async def run(server, **settings):
        async with openai.AsyncOpenAI(**server.address) as client:
            tuned = agents.ModelSettings(temperature=0, **settings)
            agent = agents.Agent(
                "Reader", model=api(server.model, client), output_type=Person, model_settings=tuned
            )
            config = agents.RunConfig(tracing_disabled=True)
            return (await agents.Runner.run(agent, TEXT, run_config=config)).final_output

    assert isinstance(asyncio.run(run(smol)), Person)
    with pytest.raises(agents.ModelBehaviorError):
        asyncio.run(run(tiny, max_tokens=TIGHT, extra_body=ENDLESS_NAME))
