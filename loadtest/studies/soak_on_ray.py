"""`loadtest.soak` on a local Ray that it starts, with two random adapters."""

import argparse
import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from loadtest.harness.servers import serving
from loadtest.soak.run import soak
from loadtest.studies.adapters import save_random_adapters

_SMALL_CACHES = (
    "--kv-cache-memory-bytes=512MiB",
    "--grammar-cache-bytes=16MiB",
    "--image-cache-bytes=16MiB",
)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m loadtest.studies.soak_on_ray", description=__doc__
    )
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for `endstop serve`, after --, such as --task")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=160)
    args = parser.parse_intermixed_args()
    with TemporaryDirectory() as temporary:
        save_random_adapters(args.model, folders := [Path(temporary, name) for name in "ab"], 8)
        lora = ["--enable-lora", "--lora-modules", *(f"{each.name}={each}" for each in folders)]
        with serving(args.model, "--ray", *_SMALL_CACHES, *lora, *args.flags) as (url, pid):
            if not asyncio.run(soak(url, args.seconds, args.clients, pid)):
                raise SystemExit("error: the soak failed")


if __name__ == "__main__":
    main()
