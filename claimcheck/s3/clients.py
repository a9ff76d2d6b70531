"""AWS clients, wired in one place."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import botocore.session
from botocore.config import Config

from claimcheck.model.config import Client


def s3_client(session: botocore.session.Session, config: Config) -> Client:
    ours = Config(
        # Presigned URLs must use SigV4 and name the regional host, or new buckets redirect.
        signature_version="s3v4",
        s3={"addressing_style": "virtual", "us_east_1_regional_endpoint": "regional"},
        response_checksum_validation="when_required",
    )
    client = session.create_client("s3", config=config.merge(ours))
    client.meta.events.register("before-call.s3.GetObject", _ask_for_checksum)
    return client


def _ask_for_checksum(params: dict[str, Any], **_: object) -> None:
    # Passing ChecksumMode instead would make botocore hash the body too, beside our own pass.
    params["headers"]["x-amz-checksum-mode"] = "ENABLED"


def fitted_config(timeout_seconds: int, *, longest_read: float) -> Config:
    """Timeouts under which a call that hangs on every try uses a third of the invocation.

    The rest is left to record the failure. Otherwise an outage would look like a crash.
    """
    tries = 3 if timeout_seconds >= 30 else 2 if timeout_seconds >= 10 else 1
    each = timeout_seconds / (6 * tries)
    return Config(
        connect_timeout=min(each, 3),
        read_timeout=min(each, longest_read),
        retries={"mode": "standard", "total_max_attempts": tries},
        tcp_keepalive=True,
    )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses garbage collection, which would only slow the loading of botocore's large models."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@dataclass(frozen=True)
class Clients:
    s3: Client
    sqs: Client
    dynamodb: Client
    events: Client = None  # only for a consumer that announces

    @staticmethod
    def date_of(parameter: str, timeout_seconds: int) -> float:
        """When an SSM parameter last changed. Few deliveries ask, so it makes its own client."""
        config = fitted_config(timeout_seconds, longest_read=5)
        ssm = botocore.session.get_session().create_client("ssm", config=config)
        return float(ssm.get_parameter(Name=parameter)["Parameter"]["LastModifiedDate"].timestamp())

    @classmethod
    def for_function(cls, timeout_seconds: int, *, announce: bool = False) -> Self:
        session = botocore.session.get_session()
        quick = fitted_config(timeout_seconds, longest_read=5)
        with _collector_paused():
            return cls(
                s3_client(session, fitted_config(timeout_seconds, longest_read=60)),
                session.create_client("sqs", config=quick),
                session.create_client("dynamodb", config=quick),
                session.create_client("events", config=quick) if announce else None,
            )
