"""Soak a server with mixed requests, cancels, new schemas and extremes, and check for leaks.

    python -m loadtest.soak http://127.0.0.1:8000 --pid PID

The mix has decisions, the server's adapters and tasks, and images if its model reads them.
It fails on a 5xx or an error in a stream, on an invalid document, on a request that gets no
reply, if an answer about an image changes, or if work or KV pages are still held at the end.
With the server's process id it reports memory too. That rises until the caches are full, so to see
it flat, serve with a small --kv-cache-memory-bytes, --grammar-cache-bytes and --image-cache-bytes.
"""

import argparse
import asyncio

from loadtest.soak.run import soak


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("--seconds", type=float, default=600, help="how long to send for (600)")
    parser.add_argument("--clients", type=int, default=160, help="requests at once (160)")
    parser.add_argument("--pid", type=int, help="the server's process, if it is on this machine")
    arguments = parser.parse_args()
    if not asyncio.run(soak(arguments.url, arguments.seconds, arguments.clients, arguments.pid)):
        raise SystemExit("error: the soak failed")


if __name__ == "__main__":
    main()
