"""The notes that tell a model about its schema, and where they go in a chat."""
