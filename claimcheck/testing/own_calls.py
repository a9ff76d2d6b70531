"""Keeping a handler's own boto3 calls on `claim.bucket` inside the process.

A handler's client may exist before the test does, so botocore's class is patched, not a client.
The answer replaces only the signing and the sending. So botocore still checks the arguments and
raises its own classes, a `Stubber` still comes first, and no credentials are needed.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any
from unittest import mock

from boto3.s3 import transfer
from botocore.awsrequest import AWSResponse
from botocore.client import BaseClient

from claimcheck.testing.bucket import BucketView, Refusal
from claimcheck.testing.stand_ins.services import Reply

# Each copy, with the write that does its work and the name of its result.
_COPIES = {
    "CopyObject": ("PutObject", "CopyObjectResult"),
    "UploadPartCopy": ("UploadPart", "CopyPartResult"),
}
_lock = threading.Lock()
_patches = ExitStack()
_views: list[BucketView] = []  # the views of the handlers that are running, in any thread
_own_view: ContextVar[BucketView | None] = ContextVar("own_view", default=None)
_answer: ContextVar[Callable[[], Reply] | None] = ContextVar("answer", default=None)


@contextmanager
def answered_by(view: BucketView) -> Iterator[None]:
    """Makes the view answer every thread's calls on its bucket, until the block ends."""
    with _lock:
        if not _views:
            _patch_botocore()
        _views.append(view)
    token = _own_view.set(view)
    try:
        yield
    finally:
        _own_view.reset(token)
        with _lock:
            _views.remove(view)
            if not _views:
                _patches.close()


def _patch_botocore() -> None:
    real_call, real_request = BaseClient._make_api_call, BaseClient._make_request

    def call(client: Any, operation: str, request: Reply) -> Any:
        token = _answer.set(_answer_to(client, operation, request))
        try:
            return real_call(client, operation, request)
        finally:
            _answer.reset(token)

    def send(client: Any, *arguments: Any, **options: Any) -> Any:
        answer = _answer.get()
        return _as_response(answer) if answer else real_request(client, *arguments, **options)

    for owner, name, replacement in (
        (BaseClient, "_make_api_call", call),
        (BaseClient, "_make_request", send),
        # The CRT's transfer client would go round botocore.
        (transfer, "_should_use_crt", lambda config: False),
    ):
        _patches.enter_context(mock.patch.object(owner, name, replacement))


def _answer_to(client: Any, operation: str, request: Reply) -> Callable[[], Reply] | None:
    """Returns a function that answers the call, or None if no view's bucket is involved."""
    if client.meta.service_model.service_name != "s3":
        return None
    request = dict(request)  # copied, because botocore adds to the caller's dict
    if view := _view_of(request.get("Bucket")):
        return lambda: view.answer(operation, request)
    source = _source_of(request) if operation in _COPIES else {}
    if source_view := _view_of(source.get("Bucket")):
        return lambda: _copy_out(client, operation, request, source_view, source)
    return None


def _view_of(bucket: object) -> BucketView | None:
    """Returns the bucket's view. A thread that a handler started has none, so takes the latest."""
    with _lock:
        views = [each for each in _views if each.name == bucket]
    own = _own_view.get()
    return own if own in views else next(reversed(views), None)


def _source_of(request: Reply) -> Reply:
    source = request.get("CopySource")
    if not isinstance(source, str):
        return dict(source) if isinstance(source, dict) else {}
    path, _, version_id = source.removeprefix("/").partition("?versionId=")
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key} | ({"VersionId": version_id} if version_id else {})


def _copy_out(
    client: Any, operation: str, request: Reply, view: BucketView, source: Reply
) -> Reply:
    """Copies out of the bucket in memory by a read and a write, since S3 cannot see the source."""
    write, result = _COPIES[operation]
    for name in ("Range", "IfMatch", "IfNoneMatch", "IfModifiedSince", "IfUnmodifiedSince"):
        if f"CopySource{name}" in request:
            source[name] = request[f"CopySource{name}"]
    read = view.answer("GetObject", source)
    if request.get("MetadataDirective") != "REPLACE":
        request = request | {name: read[name] for name in ("Metadata", "ContentType")}
    taken = client.meta.service_model.operation_model(write).input_shape.members
    arguments = {name: value for name, value in request.items() if name in taken}
    written = client._make_api_call(write, arguments | {"Body": read["Body"].read()})
    checksums = {k: v for k, v in written.items() if k == "ETag" or k.startswith("Checksum")}
    version = {"VersionId": written["VersionId"]} if "VersionId" in written else {}
    return {result: checksums, "CopySourceVersionId": read["VersionId"], **version}


def _as_response(answer: Callable[[], Reply]) -> tuple[AWSResponse, Reply]:
    try:
        reply = answer()
        status = 206 if "ContentRange" in reply else 200
    except Refusal as refusal:
        reply = {"Error": {"Code": refusal.code, "Message": refusal.message}}
        status = refusal.status
    named = {"ContentLength": "content-length", "ContentType": "content-type", "ETag": "etag"}
    headers = {header: str(reply[name]) for name, header in named.items() if name in reply}
    metadata = {"HTTPStatusCode": status, "HTTPHeaders": headers, "RetryAttempts": 0}
    return AWSResponse("", status, headers, None), {"ResponseMetadata": metadata, **reply}
