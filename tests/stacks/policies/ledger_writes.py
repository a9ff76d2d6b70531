"""The attributes that the ledger's own writes name, which IAM sees as `dynamodb:Attributes`."""

import re
from types import SimpleNamespace

from claimcheck.model.ledger import Ledger
from claimcheck.model.rows import Row, State
from tests.stacks.policies.simulator import Call

ROW = Row("claims/a.zip", "v1", state=State.DONE, updated_at=1, revision=1, lease_token="t")
NO_ROW = Row(ROW.key, ROW.version_id)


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

    config = SimpleNamespace(
        table="ledger", ledger_ttl_days=60, unfinished_days=365, lease_seconds=None
    )
    act(Ledger(SimpleNamespace(update_item=update_item), config))
    assert named
    return [Call("dynamodb:UpdateItem", table, each) for each in named for table in tables.split()]
