"""Identifies a checkpoint's weights without reading them all."""

import hashlib
from pathlib import Path

_SAMPLES, _SAMPLE_BYTES = 64, 4096


def weights_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for at in range(_SAMPLES):
                file.seek(size * at // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
