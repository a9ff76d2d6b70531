"""Checks through SQS, SNS and Kafka, with AWS's extended clients on the other side."""

import importlib
import json
import random
import sys

import boto3
import confluent_kafka as kafka
import pytest
from botocore.exceptions import ClientError

from claimcheck.messages import NotACheck, Store
from tests.support.messages import BUCKET, OTHER, keys, redeemed
from tests.support.messages import s3 as s3

pytestmark = [pytest.mark.usefixtures("moto"), pytest.mark.slow]
TEXT = "Zoë’s claim 🚗\n" * 20_000  # noqa: RUF001 - over their threshold, and not ASCII
LEGACY = pytest.mark.parametrize("legacy", [False, True])


@pytest.fixture
def extended(s3):
    """Makes one of AWS's clients. Importing it replaces boto3's Session, which is then put back."""

    def client(service, legacy=False):
        package = f"{service}_extended_client"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(boto3, "Session", boto3.Session)
            patch.setattr(boto3.session, "Session", boto3.session.Session)
            patch.setattr(boto3, "DEFAULT_SESSION", None)
            importlib.import_module(package)
            made = boto3.client(service)
        del sys.modules[package]
        assert not hasattr(boto3.client(service), "large_payload_support")
        made.large_payload_support, made.use_legacy_attribute = OTHER, legacy
        return made

    return client


@pytest.fixture
def sqs(s3):
    return boto3.client("sqs")


@pytest.fixture
def topic(s3):
    return boto3.client("sns").create_topic(Name="claims")["TopicArn"]


def subscribe(sqs, topic, name, **attributes):
    url = sqs.create_queue(QueueName=name)["QueueUrl"]
    arn = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]["QueueArn"]
    sns = boto3.client("sns")
    sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=arn, Attributes=attributes)
    return url


def bodies(sqs, url):
    received = sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=10)
    return [each["Body"] for each in received.get("Messages", [])]


def publish(topic, check):
    sns = boto3.client("sns")
    sns.publish(TopicArn=topic, Message=check.body, MessageAttributes=check.attributes)


@LEGACY
def test_we_read_what_their_sqs_client_sends(extended, sqs, legacy):
    url, theirs = sqs.create_queue(QueueName="queue")["QueueUrl"], extended("sqs", legacy)
    for text in (TEXT, "small"):
        theirs.send_message(QueueUrl=url, MessageBody=text)
    pointer, small = bodies(sqs, url)
    assert ("MessageS3Pointer" in pointer) == legacy
    store = Store(BUCKET, also_read=[OTHER])
    assert redeemed(store, pointer) == TEXT.encode()
    with pytest.raises(NotACheck) as caught:
        store.redeem(small)
    assert caught.value.plain_text == "small"


@LEGACY
def test_we_read_what_their_sns_client_sends_raw_or_wrapped(extended, sqs, topic, legacy):
    urls = [subscribe(sqs, topic, raw, RawMessageDelivery=raw) for raw in ("true", "false")]
    extended("sns", legacy).publish(TopicArn=topic, Message=TEXT)
    for url in urls:
        (body,) = bodies(sqs, url)
        assert ("MessageS3Pointer" in body) == legacy
        assert redeemed(Store(OTHER), body) == TEXT.encode()


@LEGACY
def test_they_read_what_we_send_directly_or_through_sns(extended, s3, sqs, topic, legacy):
    """Their SNS client only publishes, so its subscribers read with the one for SQS."""
    url, store = subscribe(sqs, topic, "queue", RawMessageDelivery="true"), Store(BUCKET)
    format = "extended-legacy" if legacy else "extended"
    mark = "SQSLargePayloadSize" if legacy else "ExtendedPayloadSize"
    for text in (TEXT, "small"):
        check = store.check_in(text, type="auto", format=format)
        sqs.send_message(QueueUrl=url, MessageBody=check.body, MessageAttributes=check.attributes)
        publish(topic, store.check_in(text, type="auto", format=format))
        assert check.attributes[mark]["StringValue"] == str(len(text.encode()))
        assert redeemed(store, check.body) == text.encode()
    assert bodies(extended("sqs", legacy), url) == [TEXT, TEXT, "small", "small"]
    assert len(set(keys(s3))) == 4  # a reader that deletes one must not take another's


def test_25_mb_reaches_two_queues_through_sns_and_one_filters_on_type(sqs, topic):
    claim, store = random.Random(0).randbytes(25_000_000), Store(BUCKET)
    everything = subscribe(sqs, topic, "everything")
    policy = json.dumps({"type": ["auto"]})
    autos = subscribe(sqs, topic, "autos", FilterPolicy=policy, RawMessageDelivery="true")
    with pytest.raises(ClientError, match="too long"):
        boto3.client("sns").publish(TopicArn=topic, Message="x" * 2_000_000)
    publish(topic, store.check_in(claim, type="auto"))
    publish(topic, store.check_in(b"roof", type="home"))
    assert [redeemed(store, body) for body in bodies(sqs, everything)] == [claim, b"roof"]
    assert [redeemed(store, body) for body in bodies(sqs, autos)] == [claim]


def test_25_mb_reaches_two_groups_through_kafka_which_refuses_it_whole(s3):
    claim, store = random.Random(0).randbytes(25_000_000), Store(BUCKET)
    producer = kafka.Producer({"test.mock.num.brokers": 1})
    (broker,) = producer.list_topics(timeout=20).brokers.values()
    assert broker.host == "127.0.0.1"
    with pytest.raises(kafka.KafkaException, match="MSG_SIZE_TOO_LARGE"):
        producer.produce("claims", claim, partition=0)
    producer.produce("claims", store.check_in(claim, type="auto").body, partition=0)
    assert producer.flush(20) == 0
    for group in ("assessors", "archivists"):
        address = f"{broker.host}:{broker.port}"
        with kafka.Consumer({"bootstrap.servers": address, "group.id": group}) as consumer:
            consumer.assign([kafka.TopicPartition("claims", 0, kafka.OFFSET_BEGINNING)])
            assert redeemed(store, consumer.poll(20).value()) == claim
