"""/v1/responses: a reader that makes a chat of its request, a writer, and the response store."""
