"""Calls a server every few milliseconds until standard input ends, then prints the slowest call.

It is a process of its own so that the load generator's pauses are not taken for the server's.
"""

import gc
import select
import sys
import time

from schedsvc_client import Client


def _probe(address: str) -> None:
    slowest = 0.0
    with Client(address) as client:
        client.get_status()
        gc.freeze()
        print("ready", flush=True)
        while not select.select([sys.stdin], [], [], 0.005)[0]:
            started = time.perf_counter()
            client.get_status()
            slowest = max(slowest, time.perf_counter() - started)
    print(slowest)


if __name__ == "__main__":
    _probe(sys.argv[1])
