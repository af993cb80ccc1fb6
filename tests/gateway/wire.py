"""Reading responses as they are on the wire."""

import json

from prometheus_client.parser import text_string_to_metric_families


def refusal(response, status=400):
    """The error of a response that must have failed, in OpenAI's shape."""
    assert response.status_code == status, response.text
    assert response.headers["x-request-id"]
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def events(response):
    """The data of a stream that must end with [DONE]."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *blocks, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(block.removeprefix("data: ")) for block in blocks if block[0] != ":"]


def text_of(choice):
    """The text of a choice of either route, whole or in a chunk."""
    return choice.get("text") or message_of(choice).get("content") or ""


def message_of(choice):
    return choice.get("message", choice.get("delta", {}))


def collected(response):
    """Each choice of a whole or streamed reply, as its text and the fields that end it.

    With any, it has "reasoning" too, and "calls" as [name, arguments].
    """
    streamed = response.headers["content-type"].startswith("text/event-stream")
    assert response.status_code == 200, response.text
    choices = {}
    for part in events(response) if streamed else [response.json()]:
        assert "error" not in part, part
        for choice in part["choices"]:
            so_far = choices.setdefault(choice["index"], {"text": ""})
            assert "finish_reason" not in so_far, "a chunk came after the finish"
            so_far["text"] += text_of(choice)
            message = message_of(choice)
            if "reasoning" in message:
                assert message["reasoning"] == message["reasoning_content"]
                so_far["reasoning"] = so_far.get("reasoning", "") + message["reasoning"]
            for call in message.get("tool_calls", ()):
                calls = so_far.setdefault("calls", [])
                if "id" in call:
                    assert (call["type"], call.get("index", len(calls))) == ("function", len(calls))
                    calls.append([call["function"]["name"], ""])
                calls[call.get("index", -1)][1] += call["function"]["arguments"]
            if choice["finish_reason"]:
                so_far |= {k: choice[k] for k in ("finish_reason", "stop_reason", "closed_early")}
    return [choices[index] for index in range(len(choices))]


def samples(exposition):
    """Prometheus's text as {"name{label value,...}": value}."""
    return {
        sample.name
        + (f"{{{','.join(sample.labels.values())}}}" if sample.labels else ""): sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
    }
