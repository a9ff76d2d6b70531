"""The attributes that the ledger's own writes name, which IAM sees as `dynamodb:Attributes`."""

import re
from types import SimpleNamespace

from claimcheck.ledger.codec import decode, primary_key
from claimcheck.ledger.row import Row
from claimcheck.ledger.table import Ledger
from claimcheck.model.config import ConsumerConfig
from tests.stacks.policies.simulator import Call

NO_ROW = Row("claims/a.zip", "v1")
_UNUSED = dict.fromkeys(["app", "stage", "name", "bucket", "queue_url", "dlq_url", "table"], "a")


def stored(state, **numbers):
    """With the attributes that an earlier release left on a row, which a note must not name."""
    texts = {"state": state, "lease_token": "t", "detail": "an earlier failure"}
    numbers = {"updated_at": 1, "revision": 1, "failures": 0, "lease_until": 0} | numbers
    item = primary_key(NO_ROW.identity) | {name: {"S": text} for name, text in texts.items()}
    return decode(item | {name: {"N": str(number)} for name, number in numbers.items()})


DONE, RUNNING = stored("done", expires_at=5, sealed_until=7), stored("running", expires_at=5)


def applying(row, event, tables):
    return writes(lambda ledger: ledger.apply(row, event), tables)


def writes(act, tables):
    """A call on each table for each request that `act` makes of a ledger."""
    named = []

    def update_item(**request):
        text = f"{request['UpdateExpression']} {request.get('ConditionExpression', '')}"
        # Leaves out values, keywords and functions.
        words = re.findall(r"(?<![:\w])[a-z_]+\b(?!\()", text)
        named.append(
            {
                "dynamodb:Attributes": sorted({*request["Key"], *words}),
                "dynamodb:ReturnValues": request["ReturnValues"],
            }
        )
        return {"Attributes": request["Key"]}

    config = ConsumerConfig(known_types=[], **_UNUSED)
    act(Ledger(SimpleNamespace(update_item=update_item), config))
    assert named
    return [Call("dynamodb:UpdateItem", table, each) for each in named for table in tables.split()]
