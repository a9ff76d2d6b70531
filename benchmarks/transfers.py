"""Time and memory of fetching, verifying and uploading, against a streaming server."""

import multiprocessing
import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

from benchmarks import transfer_jobs as jobs
from benchmarks.measuring import Row, medians, timed
from tests.support.large_photos import measured
from tests.support.object_server import ObjectServer, digests

MB, GIB = 10**6, 2**30


@contextmanager
def object_server() -> Iterator[None]:
    """In a process of its own, so that it does not share our interpreter's lock."""
    server = ObjectServer()
    process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
    process.start()
    try:
        with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=server.url):
            yield
    finally:
        process.kill()
        server.server_close()


def peaks(*cases: tuple[str, int]) -> list[float]:
    rounds = [[measured("-m", jobs.__name__, *case)[0] for case in cases] for _ in range(3)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def rows() -> Iterator[Row]:
    digests(6 * GIB)  # before the fork, or the first request would time out waiting for it
    with object_server():
        ours, bare = jobs.our_client(), jobs.bare_client()
        for size, rounds in ((25 * MB, 41), (250 * MB, 15)):
            pair = partial(jobs.fetch, ours, size), partial(jobs.bare_fetch, bare, size)
            seconds = medians(*map(timed, pair), rounds)
            what = f"Verified fetch, {size // MB} MB"
            yield Row(what, "ms", *(each * 1000 for each in seconds), at_most_ratio=1.1)
        pair = peaks(("fetch", GIB), ("extended", GIB))
        yield Row("Peak memory fetching 1 GiB", "MiB", *pair, at_most_ratio=1 / 20)
        pair = peaks(("verify", 6 * GIB), ("verify", 25 * MB))
        yield Row("Peak memory verifying 6 GiB", "MiB", *pair, at_most_more=32)
        pair = peaks(("upload", 2 * GIB), ("upload", 25 * MB))
        yield Row("Peak memory uploading 2 GiB", "MiB", *pair, at_most_more=128)
        (peak,) = peaks(("write_output", 6 * GIB))
        yield Row("Peak memory of write_output, 6 GiB", "MiB", peak, at_most=150)
