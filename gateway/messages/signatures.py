"""The signature of a thinking block. It proves nothing, and a caller's is never checked."""

import base64

SIGNATURE = "endstop"
"""Clients send thinking back only if it has a signature."""
_HOLDS_THINKING = f"{SIGNATURE}:"


def signature_holding(thinking: str) -> str:
    """The signature of omitted thinking, from which the next turn's prompt gets the text back."""
    return _HOLDS_THINKING + base64.b64encode(thinking.encode()).decode()


def thinking_in(signature: str) -> str:
    """Another server's signature holds no text. Raises `ValueError` if one of ours is damaged."""
    if not signature.startswith(_HOLDS_THINKING):
        return ""
    return base64.b64decode(signature.removeprefix(_HOLDS_THINKING), validate=True).decode()
