"""Anthropic's Messages API, served by translating it to and from a chat."""
