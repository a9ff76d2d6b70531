"""The attributes that the ledger's own requests name, which IAM sees as `dynamodb:Attributes`."""

import re
from types import SimpleNamespace

from claimcheck.ledger.codec import decode, primary_key
from claimcheck.ledger.row import Row
from claimcheck.ledger.table import Ledger
from claimcheck.model.config import ConsumerConfig
from tests.stacks.policies.simulator import Call

NO_ROW = Row("claims/a.zip", "v1")
_UNUSED = dict.fromkeys(["app", "stage", "name", "bucket", "queue_url", "dlq_url", "table"], "a")


def stored(state, quiet_reason=None, **numbers):
    """With the attributes that an earlier release left on a row, which a note must not name."""
    texts = {"state": state, "lease_token": "t", "detail": "an earlier failure"}
    texts |= {"quiet_reason": quiet_reason} if quiet_reason else {}
    numbers = {"updated_at": 1, "revision": 1, "failures": 0, "lease_until": 0} | numbers
    item = primary_key(NO_ROW.identity) | {name: {"S": text} for name, text in texts.items()}
    return decode(item | {name: {"N": str(number)} for name, number in numbers.items()})


DONE, RUNNING = stored("done", expires_at=5, sealed_until=7), stored("running", expires_at=5)
DEFERRED = stored("retrying", "rate_limited", expires_at=5)
PASSED_OVER = stored("skipped", "superseded", expires_at=5)


def applying(row, event, tables, **settings):
    return writes(lambda ledger: ledger.apply(row, event), tables, **settings)


def waking(run, answer, tables):
    """The read and the write of a wake, for a row that is in that run."""
    item = primary_key(NO_ROW.identity) | {"state": {"S": "running"}, "reruns": {"N": f"{run - 1}"}}
    read, write = writes(lambda ledger: ledger.wake(RUNNING, run, answer), tables, [item])
    return read, write


def writes(act, tables, items=(), **settings):
    """A call on each table for each request that `act` makes of a ledger."""
    named = []

    def update_item(**request):
        text = f"{request['UpdateExpression']} {request.get('ConditionExpression', '')}"
        note("UpdateItem", request["Key"], text, ReturnValues=request["ReturnValues"])
        return {"Attributes": request["Key"]}

    def batch_get_item(RequestItems):
        ((table, request),) = RequestItems.items()
        text = request.get("ProjectionExpression", "")
        select = "SPECIFIC_ATTRIBUTES" if text else "ALL_ATTRIBUTES"
        note("BatchGetItem", request["Keys"][0], text, Select=select)
        return {"Responses": {table: items}}

    def note(action, key, text, **more):
        # Leaves out values, keywords and functions.
        words = re.findall(r"(?<![:\w])[a-z_]+\b(?!\()", text)
        context = {"Attributes": sorted({*key, *words}), **more}
        named.append((f"dynamodb:{action}", {f"dynamodb:{k}": x for k, x in context.items()}))

    config = ConsumerConfig(known_types=[], **_UNUSED, **settings)
    act(Ledger(SimpleNamespace(update_item=update_item, batch_get_item=batch_get_item), config))
    assert named
    return [Call(action, table, each) for action, each in named for table in tables.split()]
