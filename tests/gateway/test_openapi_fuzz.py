"""Schemathesis makes requests, right and wrong, from the OpenAPI document alone."""

import pytest
import schemathesis
from hypothesis import settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
)

from tests.gateway.rig import Rig


@pytest.fixture(scope="module")
def document():
    # Every reply counts as cut off, since the script can't satisfy a generated schema.
    rig = Rig(ending={"reason": "length"}, model_names=("", "0"))
    return schemathesis.openapi.from_asgi("/openapi.json", rig.app)


operations = schemathesis.pytest.from_fixture("document")


@operations.parametrize()
@settings(max_examples=15)
def test_no_request_is_a_server_error_and_replies_are_as_documented(case):
    case.call_and_validate(
        checks=[not_a_server_error, content_type_conformance, response_schema_conformance]
    )
