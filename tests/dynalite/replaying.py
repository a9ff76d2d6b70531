"""Makes recorded requests of dynalite, and finds where it and the stand-in differ."""

from botocore.exceptions import ClientError

from claimcheck.model.errors import aws_code
from tests.dynalite.recording import key_of, whole_read

_MOST_IN_A_BATCH = 25
_PAGE = 40  # so that long reads go on from a marker


class Dynalite:
    """One table, which is given the items that each request met before it is made."""

    def __init__(self, client, table):
        self._client, self._table = client, table
        self._held = []

    def differences(self, exchanges):
        """Each exchange whose outcome is another here, with that outcome."""
        for exchange in exchanges:
            self._hold(exchange.met)
            if exchange.operation == "update_item":
                outcome = self._write(exchange.request)
            else:
                outcome = self._read(exchange.operation, exchange.request)
            message = outcome.pop("message", None)
            if outcome != exchange.outcome:
                yield exchange, outcome | ({"message": message} if message else {})

    def _write(self, request):
        request = request | {"TableName": self._table}
        # dynalite lacks this option. What AWS would return is the row that is left.
        shows_row = request.pop("ReturnValuesOnConditionCheckFailure", None) == "ALL_OLD"
        try:
            reply = self._client.update_item(**request)
            outcome = {"error": None, "returned": reply.get("Attributes")}
        except ClientError as error:
            outcome = {"error": aws_code(error), "message": str(error)}
        row = self._client.get_item(TableName=self._table, Key=request["Key"]).get("Item")
        self._held = [row] if row else []
        return {"returned": row if shows_row else None, "row": row} | outcome

    def _read(self, operation, request):
        if operation == "batch_get_item":
            (asked,) = request["RequestItems"].values()
            request = request | {"RequestItems": {self._table: asked}}
        else:
            request = {"Limit": _PAGE} | request | {"TableName": self._table}
        try:
            return {"error": None, "items": whole_read(self._client, operation, request)}
        except ClientError as error:
            return {"error": aws_code(error), "message": str(error)}

    def _hold(self, items):
        if items == self._held:
            return
        wanted = [key_of(item) for item in items]
        unwanted = [key for key in map(key_of, self._held) if key not in wanted]
        changes = [{"DeleteRequest": {"Key": key}} for key in unwanted]
        changes += [{"PutRequest": {"Item": item}} for item in items]
        for start in range(0, len(changes), _MOST_IN_A_BATCH):
            batch = changes[start : start + _MOST_IN_A_BATCH]
            reply = self._client.batch_write_item(RequestItems={self._table: batch})
            assert not reply["UnprocessedItems"]
        self._held = items
