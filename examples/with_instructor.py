"""Instructor, in its default mode, which asks for the object as a tool call."""

import os

import instructor
from openai import OpenAI
from pydantic import BaseModel


class Person(BaseModel):
    name: str
    age: int


openai = OpenAI(base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"), api_key="unused")
person = instructor.from_openai(openai).chat.completions.create(
    model=openai.models.list().data[0].id,
    messages=[{"role": "user", "content": "Ada is 36."}],
    response_model=Person,
    temperature=0,
)
print(repr(person))
