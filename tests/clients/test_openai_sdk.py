import asyncio
import inspect

import openai
import pydantic
import pytest

from tests.clients.conftest import ENDLESS_NAME, MESSAGES, TEXT, TIGHT, Person


async def settled(value):
    return await value if inspect.isawaitable(value) else value


async def final(manager, getter):
    if hasattr(manager, "__aenter__"):
        async with manager as stream:
            return await getattr(stream, getter)()
    with manager as stream:
        return getattr(stream, getter)()


@pytest.fixture(params=[openai.OpenAI, openai.AsyncOpenAI], ids=["sync", "async"])
def kind(request):
    return request.param


@pytest.fixture(params=["parse", "stream"])
def ask(request, kind):
    """Call `parse` or `stream` of one of the SDK's two APIs, and give the finished reply."""

    async def run(server, api, fields):
        client = kind(**server.address, max_retries=0)
        target = client.responses if api == "response" else client.chat.completions
        try:
            if request.param == "parse":
                return await settled(target.parse(**server.greedy, **fields))
            return await final(target.stream(**server.greedy, **fields), f"get_final_{api}")
        finally:
            await settled(client.close())

    return lambda server, api, **fields: asyncio.run(run(server, api, fields))


def test_both_apis_give_the_object(ask, smol):
    chat = ask(smol, "completion", messages=MESSAGES, response_format=Person)
    assert chat.choices[0].message.parsed.age == 36
    assert ask(smol, "response", input=TEXT, text_format=Person).output_parsed.age == 36


def test_a_tool_call_is_parsed(ask, smol):
    tools = {"tools": [openai.pydantic_function_tool(Person)], "parallel_tool_calls": False}
    [choice] = ask(smol, "completion", messages=MESSAGES, tool_choice="required", **tools).choices
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Person)


def test_at_a_tight_budget_each_raises(ask, tiny):
    tight = {"messages": MESSAGES, "max_tokens": TIGHT, **ENDLESS_NAME}
    with pytest.raises(openai.LengthFinishReasonError):
        ask(tiny, "completion", response_format=Person, **tight)
    tools = [openai.pydantic_function_tool(Person)]
    with pytest.raises(openai.OpenAIError, match=r"length limit was reached|cut short"):
        ask(tiny, "completion", tools=tools, tool_choice="required", **tight)
    with pytest.raises((pydantic.ValidationError, RuntimeError), match=r"JSON|response\.completed"):
        ask(
            tiny,
            "response",
            input=TEXT,
            text_format=Person,
            max_output_tokens=TIGHT,
            extra_body=ENDLESS_NAME,
        )
