"""The OpenAI Agents SDK, which reads OPENAI_BASE_URL and OPENAI_API_KEY."""

import sys

from agents import Agent, OpenAIProvider, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)


@function_tool
def get_tide(port: str) -> str:
    """The height of the tide at a port."""
    return f"4.2 m at {port}"


# Given a bare name, the SDK would take all before a slash for a provider.
model = OpenAIProvider().get_model(sys.argv[1])
agent = Agent(name="Pilot", model=model, tools=[get_tide])
print(Runner.run_sync(agent, "How high is the tide at Brest?").final_output)
