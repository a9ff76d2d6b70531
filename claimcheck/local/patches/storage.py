"""S3: its events, tags, versions, checksums and keys."""

import json
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from urllib.parse import parse_qsl
from xml.etree.ElementTree import Element, SubElement

from awscrt import checksums  # type: ignore[import-untyped]
from ministack.core import iam_evaluator
from ministack.services import eventbridge, s3

from claimcheck.local.patches import patch, wrap

_event_version: ContextVar[str | None] = ContextVar("version", default=None)
_held_events: ContextVar[list[Callable[[], None]] | None] = ContextVar("held", default=None)
_multipart_tags: dict[str, dict[str, str]] = {}


@patch
def _quick_checksums() -> None:
    # ministack's own checksums loop over each byte in Python, while every other request waits.
    s3._crc32c, s3._crc64nvme = checksums.crc32c, checksums.crc64nvme


@patch
def _version_ids_in_events() -> None:
    @wrap(s3, "_fire_s3_event")
    def fire(original: Any, *args: Any, **kwargs: Any) -> None:
        _event_version.set(kwargs.get("version_id"))
        original(*args, **kwargs)

    @wrap(eventbridge, "_dispatch_event")
    def dispatch(original: Any, event: dict[str, Any], *args: Any) -> None:
        if event.get("Source") == "aws.s3" and (version_id := _event_version.get()):
            detail = json.loads(event["Detail"])
            detail["object"]["version-id"] = version_id
            event["Detail"] = json.dumps(detail)
        original(event, *args)


_TAG_EVENTS = {
    "s3:ObjectTagging:Put": "Object Tags Added",
    "s3:ObjectTagging:Delete": "Object Tags Deleted",
}


@patch
def _events_for_tags_and_deletes() -> None:
    """Sends events for tag changes, which ministack omits, and gives deletes S3's own fields."""

    def announce(operation: str, event_name: str) -> None:
        @wrap(s3, operation)
        def change_tags(original: Any, bucket: str, key: str, *args: Any) -> Any:
            status, headers, _ = response = original(bucket, key, *args)
            if status < 300:
                version_id = headers.get("x-amz-version-id")
                s3._fire_s3_event_async(bucket, key, event_name, version_id=version_id)
            return response

    announce("_put_object_tagging", "s3:ObjectTagging:Put")
    announce("_delete_object_tagging", "s3:ObjectTagging:Delete")

    @wrap(s3, "_s3_event_to_eventbridge")
    def name(original: Any, event_name: str) -> Any:
        is_ours = event_name in _TAG_EVENTS
        return (_TAG_EVENTS[event_name], None) if is_ours else original(event_name)

    @wrap(eventbridge, "_dispatch_event")
    def dispatch(original: Any, event: dict[str, Any], *args: Any) -> None:
        is_of_tags = event.get("DetailType") in _TAG_EVENTS.values()
        is_delete = event.get("DetailType") == "Object Deleted"
        if event.get("Source") == "aws.s3" and (is_of_tags or is_delete):
            detail = json.loads(event["Detail"])
            del detail["object"]["size"]
            if is_of_tags:
                del detail["object"]["sequencer"]
            event["Detail"] = json.dumps(detail)
        original(event, *args)


@patch
def _tags_before_events() -> None:
    @wrap(s3, "_fire_s3_event_async")
    def fire_later(original: Any, *args: Any, **kwargs: Any) -> None:
        if (held := _held_events.get()) is None:
            original(*args, **kwargs)
        else:
            held.append(lambda: original(*args, **kwargs))

    @wrap(s3, "_dispatch")
    def request(original: Any, *args: Any) -> Any:
        held: list[Callable[[], None]] = []
        token = _held_events.set(held)
        try:
            return original(*args)
        finally:
            _held_events.reset(token)
            for fire in held:
                fire()

    @wrap(s3, "_create_multipart_upload")
    def create(original: Any, bucket: str, key: str, headers: dict[str, str]) -> Any:
        before = set(s3._multipart_uploads.keys())
        response = original(bucket, key, headers)
        for upload_id in set(s3._multipart_uploads.keys()) - before:
            pairs = parse_qsl(headers.get("x-amz-tagging", ""), keep_blank_values=True)
            _multipart_tags[upload_id] = dict(pairs)
        return response

    @wrap(s3, "_complete_multipart_upload")
    def complete(original: Any, bucket: str, key: str, body: bytes, query: Any, *args: Any) -> Any:
        response = original(bucket, key, body, query, *args)
        if response[0] == 200 and (tags := _multipart_tags.pop(s3._qp(query, "uploadId"), None)):
            s3._object_tags[bucket, key, response[1].get("x-amz-version-id")] = tags
        return response

    @wrap(s3, "_post_object")
    def post(original: Any, bucket: str, body: bytes, headers: dict[str, str]) -> Any:
        response = original(bucket, body, headers)
        parts = s3._parse_multipart_form(headers.get("content-type", ""), body)
        fields = {name: value for name, _, _, value in parts}
        if response[0] < 400 and "tagging" in fields:
            version = (bucket, fields["key"].decode(), response[1].get("x-amz-version-id"))
            s3._object_tags[version] = s3._parse_tags_xml(fields["tagging"])
        return response


@patch
def _reads_by_version() -> None:
    def tagging(original: Any, bucket: str, key: str, *args: Any) -> Any:
        """A version has tags even when its key is behind a delete marker."""
        objects = (s3._ensure_bucket(bucket) or {}).get("objects")
        if objects is None or key in objects or not s3._qp(args[-1] or {}, "versionId"):
            return original(bucket, key, *args)
        objects[key] = {}
        try:
            return original(bucket, key, *args)
        finally:
            del objects[key]

    wrap(s3, "_get_object_tagging")(tagging)
    wrap(s3, "_put_object_tagging")(tagging)
    wrap(s3, "_delete_object_tagging")(tagging)

    @wrap(s3, "_get_object")
    def get(original: Any, bucket: str, key: str, headers: dict[str, str], *args: Any) -> Any:
        status, reply, body = original(bucket, key, headers, *args)
        span = status == 200 and "range" in headers and s3._parse_range(headers["range"], len(body))
        if not span:
            return status, reply, body
        first, last = span
        reply = {k: v for k, v in reply.items() if not k.startswith("x-amz-checksum")}
        reply["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
        reply["Content-Length"] = str(last - first + 1)
        return 206, reply, body[first : last + 1]


_ENCODED = {"Key", "KeyMarker", "NextKeyMarker", "Prefix", "Delimiter"}
_url_encoding = ContextVar("url_encoding", default=False)


@patch
def _keys_with_control_characters() -> None:
    """Keys that hold control characters, which S3 allows."""

    # XML cannot carry most control characters, so one such key would spoil the whole listing.
    @wrap(s3, "_xml_body")
    def serialise(original: Any, root: Element) -> Any:
        if root.tag in ("ListVersionsResult", "ListMultipartUploadsResult") and _url_encoding.get():
            for element in root.iter():
                if element.tag in _ENCODED and element.text:
                    element.text = s3._url_encode(element.text)
            SubElement(root, "EncodingType").text = "url"
        return original(root)

    def listing(original: Any, bucket: str, query: Any) -> Any:
        _url_encoding.set(s3._qp(query, "encoding-type") == "url")
        return original(bucket, query)

    wrap(s3, "_list_object_versions")(listing)
    wrap(s3, "_list_multipart_uploads")(listing)

    @wrap(iam_evaluator, "_fnmatch_compile")
    def wildcard(original: Any, *args: Any) -> re.Pattern[str]:
        """In a policy, * and ? match a newline too."""
        pattern = original(*args)
        return re.compile(pattern.pattern.removesuffix("$") + r"\Z", pattern.flags | re.DOTALL)
