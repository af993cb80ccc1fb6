"""Pydantic AI's Anthropic provider. The arguments are the server's address and the model's name."""

import sys

from pydantic_ai import Agent, ModelResponse
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

provider = AnthropicProvider(base_url=sys.argv[1], api_key="unused")
agent = Agent(AnthropicModel(sys.argv[2], provider=provider), model_settings={"temperature": 0})


@agent.tool_plain
def get_tide(port: str) -> str:
    """The height of the tide at a port."""
    return f"4.2 m at {port}"


run = agent.run_sync("How high is the tide at Brest?")
for usage in (each.usage for each in run.all_messages() if isinstance(each, ModelResponse)):
    print(f"{usage.cache_read_tokens} of {usage.input_tokens} prompt tokens were cached.")
print(run.output)
