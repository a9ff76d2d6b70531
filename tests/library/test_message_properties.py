"""What holds for any payload, any limit and any junk."""

import copy
import json
import random

import pytest
from hypothesis import HealthCheck, example, given, seed, settings
from hypothesis import strategies as st

from claimcheck.messages import NotACheck, RedeemError, Store, wire
from claimcheck.model.errors import UsageError
from tests.support.messages import BUCKET, POINTER, envelope, redeemed
from tests.support.messages import s3 as s3
from tests.support.rig import s3_event

pytestmark = [pytest.mark.usefixtures("moto"), pytest.mark.slow]


def seeded(examples):
    loose = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    return lambda test: seed(14)(settings(max_examples=examples, **loose)(test))


ANY_TEXT = st.text(st.characters() | st.sampled_from("\ud800\udfff\0/.%"), max_size=20)
ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | ANY_TEXT
    | st.sampled_from([10**400, "=", "QQ", "A" * 2000, "s3://", f"s3://{BUCKET}/", "..", "/"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(ANY_TEXT, inner, max_size=3),
    max_leaves=4,
)
FACTS = {"size": 1, "sha256": "0" * 64}
OBJECT = {"key": "a", "size": 1, "versionId": "1"}
FORMS = [
    {"claimId": "a", "type": "b", "payload": {"inline": "QQ==", **FACTS}},
    {"claimId": "a", "payload": {"ref": f"s3://{BUCKET}/a", "versionId": "1", **FACTS}},
    {"claimId": "a", "payload": {"ref": "a"}},
    [POINTER, {"s3BucketName": BUCKET, "s3Key": "a"}],
    {
        "Records": [
            {"eventName": "ObjectCreated:Put", "s3": {"bucket": {"name": BUCKET}, "object": OBJECT}}
        ]
    },
    {k: v for k, v in s3_event(BUCKET, "a", "1", 1).items() if k.startswith(("source", "detail"))},
    {"Type": "Notification", "Message": "a", "MessageAttributes": {"ExtendedPayloadSize": {}}},
]


def places(value):
    if isinstance(value, dict | list):
        for name in value if isinstance(value, dict) else range(len(value)):
            yield value, name
            yield from places(value[name])


@st.composite
def damaged(draw):
    """A good message with one part replaced or removed, since random text never gets far."""
    value = copy.deepcopy(draw(st.sampled_from(FORMS)))
    holder, name = draw(st.sampled_from(list(places(value))))
    holder[name] = draw(ANY_JSON)
    if draw(st.integers(0, 5)) == 5:
        del holder[name]
    return json.dumps(value, ensure_ascii=draw(st.booleans()))


@pytest.mark.parametrize("limit", [400, 1001, 1002, 1003, 2**16])
def test_a_payload_rides_inline_exactly_while_its_body_fits(s3, limit):
    store, roomy = Store(BUCKET, max_message_bytes=limit), Store(BUCKET, max_message_bytes=10**6)
    edge, forms = (limit - len(roomy.check_in(b"", type="auto").body)) * 3 // 4, set()
    for size in range(edge - 8, edge + 5):
        data = random.Random(size).randbytes(size)
        body, inline = (each.check_in(data, type="auto").body for each in (store, roomy))
        assert len(body.encode()) <= limit
        assert (body == inline) == (len(inline) <= limit)
        assert redeemed(store, body) == data
        forms.add(body == inline)
    assert forms == {True, False}


def test_any_bytes_survive_and_no_body_exceeds_the_limit(s3):
    stores = {limit: Store(BUCKET, max_message_bytes=limit) for limit in (0, 200, 400, 700)}

    @seeded(150)
    @given(
        st.integers(0, 600).flatmap(lambda size: st.binary(min_size=size, max_size=size)),
        st.sampled_from(list(stores)),
        st.none() | st.text("aé🚗 +%?#&", max_size=5).map("<{}>".format),
        st.dictionaries(st.sampled_from(["é", "Type"]), ANY_TEXT),
    )
    def holds(data, limit, id, fields):
        try:
            body = stores[limit].check_in(data, type="auto", id=id, fields=fields).body
        except UsageError:  # only when even the check does not fit, with room for a version id
            assert (
                len(stores[0].check_in(data, type="auto", id=id, fields=fields).body)
                > limit - 9
                > 0
            )
            return
        assert len(body.encode()) <= limit if limit else "inline" not in json.loads(body)["payload"]
        assert redeemed(stores[limit], body) == data

    holds()


def test_junk_raises_only_our_errors(s3, monkeypatch):
    # moto would crash when its error names a key that XML cannot hold. Now it sends that XML.
    monkeypatch.setattr("xmltodict._validate_text", lambda value, kind: value)
    s3.put_object(Bucket=BUCKET, Key="a", Body=b"A")
    store, reasons = Store(BUCKET), set()

    @seeded(1500)
    @given(st.one_of(damaged(), damaged().map(envelope), st.binary() | ANY_JSON))
    @example("[" * 100_000 + "]" * 100_000)
    @example('{"claimId":"a","payload":' + '{"ref":' * 100_000)
    @example(envelope("[" * 100_000))
    @example('{"claimId":"a","payload":{"ref":"a","size":' + "9" * 5000 + "}}")
    @example('{"claimId":"a","payload":{"ref":"a","size":1e999}}')
    @example('{"claimId":"a","payload":{"ref":"\\ud800"}}')
    @example('{"claimId":"a","payload":{"inline":"é!"}}')
    @example(b"s3://ours/\xff")
    @example("s3://ours/\0")
    @example("s3://\x1b[2J/a")  # few draws change only the bucket
    def holds(body):
        if isinstance(body, str):
            assert isinstance(wire.declared_type(body), str | None)
            assert not wire.is_test_event(body)
        try:
            store.redeem(body).close()
        except RedeemError as error:
            reasons.add(error.reason)
            if not str(error).isprintable():
                pytest.fail(f"the message's own text reached the error: {error!r}")
            if isinstance(error, NotACheck) and error.plain_text:
                error.plain_text.encode()  # an intake stores it

    holds()
    assert len(reasons) == 4  # the junk got as far as S3, and as far as verifying
