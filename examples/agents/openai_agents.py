"""The OpenAI Agents SDK, which reads OPENAI_BASE_URL and OPENAI_API_KEY."""

import sys

from agents import Agent, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)


@function_tool
def get_tide(port: str) -> str:
    """The height of the tide at a port."""
    return f"4.2 m at {port}"


agent = Agent(name="Pilot", model=sys.argv[1], tools=[get_tide])
print(Runner.run_sync(agent, "How high is the tide at Brest?").final_output)
