"""Reads the bytes of a data: URL, in pieces, since decoding base64 holds the GIL."""

import binascii
import re
from urllib.parse import unquote_to_bytes

_START = re.compile(r"\s{0,16}data:([^,]{0,256}),", re.IGNORECASE)
_PIECE = 2**18
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_url(url: str) -> bool:
    return bool(_START.match(url))


def read_data_url(url: str) -> bytes:
    """Raises `ValueError`. The stated media type is unused, since clients often get it wrong."""
    start = _START.match(url)
    if not (start and start[1].lower().rstrip().endswith(";base64")):
        raise ValueError("its data: URL doesn't have ;base64 before the comma")
    pieces, left, at = list[bytes](), b"", start.end()
    try:
        while at < len(url):
            end = at + _PIECE
            if (escape := url.find("%", end - 2, end)) >= 0:
                end = escape
            # Clients wrap lines, escape characters, drop the padding or use the URL-safe alphabet.
            text = unquote_to_bytes(url[at:end].encode("ascii"))
            text, at = left + text.translate(_FROM_URL_SAFE, b" \t\r\n"), end
            whole = max(len(text) - 4, 0) // 4 * 4
            pieces.append(binascii.a2b_base64(text[:whole], strict_mode=True))
            left = text[whole:]
        left = left.rstrip(b"=")
        pieces.append(binascii.a2b_base64(left + b"=" * (-len(left) % 4), strict_mode=True))
    except ValueError:
        raise ValueError("its data: URL is not valid base64") from None
    return b"".join(pieces)
