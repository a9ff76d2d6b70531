"""`claim.token` is as long in a test as on AWS, and as long as the manual says."""

import math

from claimcheck import consumer
from claimcheck.model.checks import Token
from claimcheck.testing import Stage, run


def promised(name, key):
    """The manual's bound, in which a quote or a backslash counts twice."""
    size = len(f"{name}{key}".encode()) + key.count('"') + key.count("\\")
    return math.ceil(4 * size / 3) + 99


def test_version_ids_in_memory_are_as_long_as_s3s():
    handler = consumer(lambda claim: [claim.version_id, claim.token])
    stage = Stage()
    stage.add_consumer("read", handler)
    version_id, token = stage.wait(stage.upload(b"1", key="claims/march.csv"))[0].result
    assert len(version_id) == len(run(handler, b"1").result[0]) == 32
    assert len(token) == 103 <= promised("read", "claims/march.csv")


def test_no_token_is_longer_than_the_manual_says():
    def longest(name, key):  # S3's largest object is 50 TB
        return len(str(Token(name, 9999, key, "v" * 32, 50 * 10**12, 2**33 - 1)))

    for key in ("a", "ab", "abc", "claims/Łódź.csv", '"\\' * 512):
        assert promised("read", key) - 2 <= longest("read", key) <= promised("read", key)
    assert longest("n" * 40, "k" * 1024) <= promised("n" * 40, "k" * 1024) == 1518
