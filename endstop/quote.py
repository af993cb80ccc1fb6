"""The Pydantic type for a string with the `x-quote` keyword."""

from typing import Annotated

from pydantic import Field

Quote = Annotated[str, Field(json_schema_extra={"x-quote": True})]
"""A string that the model must copy from the request's source text."""
