"""Anthropic's SDK. The arguments are the server's address and the model's name."""

import sys

from anthropic import Anthropic, beta_tool

client = Anthropic(base_url=sys.argv[1], api_key="unused")


@beta_tool
def get_tide(port: str) -> str:
    """The height of the tide at a port."""
    return f"4.2 m at {port}"


runner = client.beta.messages.tool_runner(
    model=sys.argv[2],
    max_tokens=1024,
    messages=[{"role": "user", "content": "How high is the tide at Brest?"}],
    tools=[get_tide],
    max_iterations=5,
    extra_body={"temperature": 0},
)
for message in runner:
    cached = message.usage.cache_read_input_tokens
    print(f"{cached} of {cached + message.usage.input_tokens} prompt tokens were cached.")
print(message.content[-1].text)
