"""/v1/responses, as a translation to and from a chat completion."""
