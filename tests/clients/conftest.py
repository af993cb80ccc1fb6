from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from tests.conftest import SMOL
from tests.models import tiny_smol
from tests.servers import smol_server, tiny_server


class Person(BaseModel):
    name: str
    age: int


TEXT = "As JSON: Ada is 36."
MESSAGES = [{"role": "user", "content": TEXT}]
ENDLESS_NAME = {"logit_bias": {"81": 100}}
"""Token 81 is "a", so no budget is enough."""
TIGHT = 32


@dataclass(frozen=True)
class Target:
    address: dict
    model: str

    @property
    def greedy(self):
        return {"model": self.model, "temperature": 0}


@pytest.fixture(scope="session")
def smol():
    return Target({"base_url": f"{smol_server().url}/v1", "api_key": "unused"}, SMOL)


@pytest.fixture(scope="session")
def tiny():
    """For replies under `ENDLESS_NAME`, which run out of tokens whatever the weights."""
    return Target({"base_url": f"{tiny_server().url}/v1", "api_key": "unused"}, str(tiny_smol()))
