"""Pydantic AI: an agent whose output is a Pydantic class."""

import os

from openai import OpenAI
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


class Person(BaseModel):
    name: str
    age: int


server = {"base_url": os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"), "api_key": "unused"}
model = OpenAIChatModel(
    OpenAI(**server).models.list().data[0].id, provider=OpenAIProvider(**server)
)

agent = Agent(model, output_type=Person, model_settings={"temperature": 0})
print(repr(agent.run_sync("Ada is 36.").output))
