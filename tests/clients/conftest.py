import pytest
from pydantic import BaseModel

from tests.conftest import SMOL
from tests.servers import smol_server


class Person(BaseModel):
    name: str
    age: int


TEXT = "As JSON: Ada is 36."
MESSAGES = [{"role": "user", "content": TEXT}]
GREEDY = {"model": SMOL, "temperature": 0}
ENDLESS_NAME = {"logit_bias": {"81": 100}}
"""Token 81 is "a", so no budget is enough."""
TIGHT = 32


@pytest.fixture(scope="session")
def address():
    return {"base_url": f"{smol_server().url}/v1", "api_key": "unused"}
