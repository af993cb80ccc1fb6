"""`x-quote` for Pydantic."""

from typing import Annotated

from pydantic import Field

Quote = Annotated[str, Field(json_schema_extra={"x-quote": True})]
"""A string that is held to the source's own text."""
