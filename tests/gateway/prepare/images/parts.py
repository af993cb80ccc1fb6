"""Messages with images, for a rig that serves a model which reads them."""

import base64

from tests.gateway.rig import Rig
from tests.vision_models import noise, tiny_vision_model

FIRST, SECOND = noise(50, 40), noise(24, 70, seed=1, format="JPEG")


def seeing(name="qwen3_vl", **options):
    return Rig.serving(tiny_vision_model(name), **options)


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image(data=FIRST):
    """`data` is a file, or a URL."""
    url = data if isinstance(data, str) else data_url(data)
    return {"type": "image_url", "image_url": {"url": url}}


def said(*parts, role="user", **fields):
    """Each part is a text, an image's file or a part."""
    forms = {str: lambda text: {"type": "text", "text": text}, bytes: image, dict: dict}
    return {"role": role, "content": [forms[type(part)](part) for part in parts], **fields}


def prompt_text(rig, request):
    """The prompt, with each image's span written as its index in braces."""
    tokens, text, at = rig.pipeline.encoder.vocabulary.tokens, b"", 0
    for index, each in enumerate(request.images):
        text += b"".join(tokens[token] for token in request.prompt[at : each.start])
        text, at = text + b"{%d}" % index, each.end
    return (text + b"".join(tokens[token] for token in request.prompt[at:])).decode()
