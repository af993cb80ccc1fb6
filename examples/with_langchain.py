"""LangChain's `with_structured_output` and `bind_tools`."""

import os

from langchain_openai import ChatOpenAI
from openai import OpenAI
from pydantic import BaseModel


class Person(BaseModel):
    name: str
    age: int


def weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It is raining in {city}."


server = {"base_url": os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"), "api_key": "unused"}
llm = ChatOpenAI(**server, model=OpenAI(**server).models.list().data[0].id, temperature=0)

print(repr(llm.with_structured_output(Person).invoke("As JSON: Ada is 36.")))

reply = llm.bind_tools([weather], tool_choice="weather").invoke("What is the weather in Lisbon?")
print(weather(**reply.tool_calls[0]["args"]))
