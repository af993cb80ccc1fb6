"""The OpenAI SDK: a parsed object from each API, then a tool call and its result."""

import os

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel


class Person(BaseModel):
    name: str
    age: int


class Weather(BaseModel):
    """Get the weather in a city."""

    city: str


client = OpenAI(base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"), api_key="unused")
common = {"model": client.models.list().data[0].id, "temperature": 0}

messages = [{"role": "user", "content": "As JSON: Ada is 36."}]
reply = client.chat.completions.parse(**common, messages=messages, response_format=Person)
print(repr(reply.choices[0].message.parsed))
print(repr(client.responses.parse(**common, input=messages, text_format=Person).output_parsed))

messages = [{"role": "user", "content": "What is the weather in Lisbon?"}]
tools = {"tools": [pydantic_function_tool(Weather)], "parallel_tool_calls": False}
reply = client.chat.completions.parse(**common, **tools, messages=messages, tool_choice="required")
[call] = reply.choices[0].message.tool_calls
print(repr(call.function.parsed_arguments))

result = {"role": "tool", "tool_call_id": call.id, "content": '{"weather": "rain"}'}
messages += [reply.choices[0].message, result]
reply = client.chat.completions.create(**common, messages=messages, max_tokens=20)
print(reply.choices[0].message.content)
