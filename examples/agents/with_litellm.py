"""LiteLLM, which reads OPENAI_BASE_URL and OPENAI_API_KEY."""

import json
import sys

import litellm

port = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
tools = [{"type": "function", "function": {"name": "get_tide", "parameters": port}}]
messages = [{"role": "user", "content": "How high is the tide at Brest?"}]

for _ in range(5):
    reply = litellm.completion(model=f"openai/{sys.argv[1]}", messages=messages, tools=tools)
    messages.append(message := reply.choices[0].message)
    if not message.tool_calls:
        break
    for call in message.tool_calls:
        result = f"4.2 m at {json.loads(call.function.arguments)['port']}"
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(message.content)
