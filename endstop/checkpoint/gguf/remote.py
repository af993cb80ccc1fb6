"""Reads the header of a GGUF file on the hub, without downloading its weights."""

import tempfile
from pathlib import Path

from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from endstop.worker.weights.gguf.header import CutShort, GgufHeader, parse_header

# A header doesn't state its length. With a vocabulary, it is 1 to 16 MiB.
_FIRST_BYTES, _GROWTH, _MOST_BYTES = 2**20, 4, 2**28
_TIMEOUT_SECONDS = 30


def remote_header(repository: str, commit: str, file: str) -> GgufHeader:
    """The header's tensors can't be read, since their file isn't here."""
    url, wanted = hf_hub_url(repository, file, revision=commit), _FIRST_BYTES
    with tempfile.NamedTemporaryFile() as start:
        while True:
            headers = build_hf_headers() | {"Range": f"bytes={start.tell()}-{wanted - 1}"}
            with get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
            ) as reply:
                if reply.raise_for_status().status_code != 206:  # A mirror may ignore the range.
                    start.seek(0)
                for chunk in reply.iter_bytes():
                    start.write(chunk)
                    if start.tell() >= wanted:
                        break
            start.flush()
            try:
                return parse_header(Path(start.name), file)
            except CutShort:
                if start.tell() < wanted or wanted >= _MOST_BYTES:
                    raise
                wanted *= _GROWTH
