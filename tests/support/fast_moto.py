"""Two empty accounts for a test: one on the stand-ins, and a slower one on moto."""

import functools
import os
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import boto3
import botocore.hooks
import botocore.session
from botocore import xform_name
from botocore.client import BaseClient
from botocore.config import Config
from botocore.validate import validate_parameters

from claimcheck.testing.stand_ins.dynamodb import DynamoDB
from claimcheck.testing.stand_ins.s3 import S3
from claimcheck.testing.stand_ins.services import SSM, EventBridge, pages
from claimcheck.testing.stand_ins.sqs import SQS

# Every new session would inspect each built-in hook's signature, and alias its event, again.
_aliased = staticmethod(botocore.hooks.EventAliaser(None)._alias_event_name)
_accepts_kwargs = functools.lru_cache(maxsize=1024)(botocore.hooks.accepts_kwargs)
_create_client = botocore.session.Session.create_client
shared_session = functools.cache(boto3.Session)


@functools.cache
def _operations(service):
    model = shared_session()._session.get_service_model(service)
    return model, {xform_name(name): name for name in model.operation_names}


class ThinClient(BaseClient):
    """Calls go through `BaseClient._make_api_call`, where a test can intercept them."""

    def __init__(self, session, service, region_name=None, config=None, **options):
        self.service = service
        self._real = functools.cache(
            lambda: _create_client(session, service, region_name, config=config, **options)
        )
        self.meta = SimpleNamespace(
            config=config or Config(),
            region_name=region_name or session.get_config_variable("region"),
            endpoint_url=f"https://{service}.us-east-1.amazonaws.com",
            events=SimpleNamespace(register=lambda event, handler: None),
        )

    def __getattr__(self, name):
        if name.startswith("generate_presigned_") or name == "_request_signer":
            return getattr(self._real(), name)  # signing makes no call
        if operation := _operations(self.service)[1].get(name):
            return lambda **request: self._make_api_call(operation, request)
        raise AttributeError(name)

    def get_paginator(self, name):
        return pages(getattr(self, name))


def _thin_client(session, service_name, *arguments, **options):
    return ThinClient(session, service_name, *arguments, **options)


@contextmanager
def on_stand_ins():
    """Every client that is made meanwhile is a thin one. Requests must fit AWS's API models."""
    sqs, lock = SQS(time.time), threading.RLock()
    aws = SimpleNamespace(s3=S3(time.time), sqs=sqs, dynamodb=DynamoDB(), ssm=SSM())
    aws.events = EventBridge(time.time, sqs.send_message)

    def call(client, operation, request):
        # botocore turns a CopySource into text before it validates.
        sent = request | ({"CopySource": "a/b"} if "CopySource" in request else {})
        model = _operations(client.service)[0].operation_model(operation)
        validate_parameters(sent, model.input_shape)
        with lock:
            return getattr(getattr(aws, client.service), xform_name(operation))(**request)

    with (
        _quick_sessions(),
        mock.patch.object(botocore.session.Session, "create_client", _thin_client),
        mock.patch.object(BaseClient, "_make_api_call", call),
    ):
        yield aws


@functools.cache
def _moto():
    """Imported late, since that takes a second."""
    from moto import mock_aws
    from moto.sqs.models import SQSBackend

    # A session that is older than moto's import lacks its hook, and would call AWS itself.
    shared_session.cache_clear()
    return mock_aws, SQSBackend


@contextmanager
def on_moto():
    """moto intercepts by AWS's own host names, before anything is sent."""
    mock_aws, SQSBackend = _moto()
    receive = SQSBackend.receive_message

    def receive_at_once(backend, queue, count, wait_seconds, *arguments, **options):
        """moto shows every visible message to a short poll, so a long one would only wait."""
        return receive(backend, queue, count, 0, *arguments, **options)

    with (
        _quick_sessions(),
        mock.patch.object(SQSBackend, "receive_message", receive_at_once),
        mock_aws(),
    ):
        del os.environ["AWS_ENDPOINT_URL"]
        # A call that moto missed must end on loopback, and not at AWS.
        os.environ.update(https_proxy="http://127.0.0.1:9", http_proxy="http://127.0.0.1:9")
        yield


@contextmanager
def _quick_sessions():
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(botocore.hooks, "accepts_kwargs", _accepts_kwargs),
        mock.patch.object(botocore.hooks.EventAliaser, "_alias_event_name", _aliased),
    ):
        yield
