"""Two questions about the picture of a receipt, each under a schema."""

from base64 import b64encode
from typing import Any, NamedTuple

from loadtest.workloads import Body

MOST_TOKENS = 256


def data_url(data: bytes) -> str:
    kind = "jpeg" if data.startswith(b"\xff\xd8") else "png"
    return f"data:image/{kind};base64,{b64encode(data).decode()}"


def image_part(data: bytes) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_url(data)}}


class Question(NamedTuple):
    lengths: dict[str, int]
    """The most characters in each field. Without a limit, a small model may never end a string."""

    @property
    def text(self) -> str:
        return f"Extract {', '.join(self.lengths)} from this receipt. Reply in JSON."

    def about(self, *images: bytes) -> Body:
        """The images come first, so that a prefix cache can serve another question about them."""
        fields = {key: {"type": "string", "maxLength": most} for key, most in self.lengths.items()}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        content = [*map(image_part, images), {"type": "text", "text": self.text}]
        return {
            "messages": [{"role": "user", "content": content}],
            "response_format": {
                "type": "json_schema",
                "json_schema": {
                    "name": "facts",
                    "schema": schema | {"additionalProperties": False},
                },
            },
            "temperature": 0,
            "max_tokens": MOST_TOKENS,
        }


FIRST = Question({"company": 60, "date": 20, "address": 120, "total": 12})
SECOND = Question({"first_item": 60, "time": 20, "phone": 20, "tax": 12})
