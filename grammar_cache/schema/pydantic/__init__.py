"""Reads what Pydantic means by the schemas that it writes."""
