"""One consumer's table. Rows are read consistently, and every change but a wake is an event."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from botocore.exceptions import ClientError

from claimcheck.ledger import codec
from claimcheck.ledger.codec import Condition, Item, Update, Value
from claimcheck.ledger.events import Event
from claimcheck.ledger.machine import Refused, step
from claimcheck.ledger.row import JsonText, Row
from claimcheck.model.checks import BELOW_A_FILE, CURRENT, Check, Identity
from claimcheck.model.config import TROUBLE_INDEX, Client, ConsumerConfig
from claimcheck.model.errors import DENIED, ClaimCheckError, aws_code
from claimcheck.model.states import FINAL, WAITS, Reason, State

MAX_BATCH = 100
_MAX_FRUITLESS_READS = 10
_CONSISTENT = {"ConsistentRead": True}
_FOR_A_WAKER = Condition(", ".join(f"#{name}" for name in codec.WAKER_READS))
_NO_TROUBLE = {Reason.SUPERSEDED, Reason.DELETED, Reason.BY_HANDLER, Reason.UNFINISHED, *WAITS}
_NO_TROUBLE |= {Reason.OBSOLETE, Reason.UNREADABLE_ROW}  # which are never stored
Marker = dict[str, Any] | None
Segment = tuple[int, int]  # of a scan, and how many there are
Rows = Mapping[str, Mapping[Identity, Row]]  # by consumer


class Applied(NamedTuple):
    row: Row  # as the table holds it, whether or not the event was refused
    refused: Refused | None = None


class Ledger:
    """Without `results`, it reads all of a row but its result, note, answer and outputs' names."""

    def __init__(
        self,
        dynamodb: Client,
        config: ConsumerConfig,
        clock: Callable[[], float] | None = None,
        *,
        results: bool = True,
    ) -> None:
        self._results = results
        self._dynamodb = dynamodb
        self._config = config
        self._table = config.table
        self._clock = clock or time.time

    @cached_property
    def _small(self) -> Condition:
        return Condition(", ".join(f"#{name}" for name in codec.small_attributes(self._config)))

    @property
    def shows_results(self) -> bool:
        return self._results

    @cached_property
    def without_results(self) -> "Ledger":
        return Ledger(self._dynamodb, self._config, self._clock, results=False)

    # Writing.

    def apply(self, seen: Row, event: Event) -> Applied:
        """Applies the event to the row, with one compare-and-swap if `seen` is up to date.

        `seen` may be old, or a guess that the row is absent. A write that fails returns the real
        row, and the event is applied to that. Where nothing is to be written, a read confirms it.
        """
        row, is_fresh = seen, False
        while True:
            after = step(row, event, self._config, self._clock())
            if isinstance(after, Row) and (update := codec.swap(row, after)):
                written, item = self.update(seen.identity, update)
                row = codec.decode(item) if item else Row(*seen.identity)
                if written:
                    return Applied(row)
            elif is_fresh:
                return Applied(row, after if isinstance(after, Refused) else None)
            else:
                row = self.row(seen)
            is_fresh = True

    def wake(self, check: Check, run: int, answer: JsonText) -> State | None:
        """`deferred` if the run goes on, `dead` if only a redrive would, and otherwise None."""
        key = codec.primary_key(check.identity)
        found = self._read_batch([key], _expressions(Projection=_FOR_A_WAKER) | _CONSISTENT)
        state = next((codec.state_of_run(item, run) for item in found), None)
        if state is None or state in FINAL:
            return None
        # A redrive resumes a dead run, whose handler will not ask again, so that keeps it too.
        if not self.update(check.identity, codec.waking(run, answer), blind=True)[0]:
            return None
        return State.DEAD if state == State.DEAD else State.DEFERRED

    def update(
        self, identity: Identity, update: Update, *, blind: bool = False
    ) -> tuple[bool, Item]:
        """Whether the condition held, and the item that is there now. Only for a rate's item may
        anyone else call this."""
        values = {f"new_{k}": value for k, value in update.values.items() if value is not None}
        sets = [f"#{k} = :new_{k}" for k, value in update.values.items() if value is not None]
        for name, more in update.increments.items():
            sets.append(f"#{name} = if_not_exists(#{name}, :zero) + :more_{name}")
            values |= {"zero": 0, f"more_{name}": more}
        removed = [f"#{name}" for name, value in update.values.items() if value is None]
        clauses = {"SET": sets, "REMOVE": removed}
        text = " ".join(f"{verb} {', '.join(parts)}" for verb, parts in clauses.items() if parts)
        try:
            response = self._dynamodb.update_item(
                TableName=self._table,
                Key=codec.primary_key(identity),
                ReturnValues="NONE" if blind else "ALL_NEW",
                ReturnValuesOnConditionCheckFailure="NONE" if blind else "ALL_OLD",
                **_expressions(Update=Condition(text, values), Condition=update.condition),
            )
        except ClientError as error:
            if aws_code(error) != "ConditionalCheckFailedException":
                raise
            return False, error.response.get("Item", {})
        return True, response.get("Attributes", {})

    # Reading given versions.

    def row(self, version: Check | Row) -> Row:
        [row] = self.rows([version.identity]).values()
        return row

    def rows(self, identities: Sequence[Identity]) -> dict[Identity, Row]:
        """A row for each identity, even where the table has no item. In a mirror, that is one row
        for each of their keys."""
        if self._config.follows_content:
            identities = [(k, x if x.startswith(BELOW_A_FILE) else CURRENT) for k, x in identities]
        found = {identity: Row(*identity) for identity in identities}
        # A consumer of folders has no row for a file.
        asked = (x for x in found if x[0].endswith("/") or not self._config.folder)
        keys = list(map(codec.primary_key, asked))
        for start in range(0, len(keys), MAX_BATCH):
            items = self._read_batch(keys[start : start + MAX_BATCH], self._request())
            for row in (codec.decode(item, whole=self._results) for item in items):
                found[row.identity] = row
        return found

    def rows_of_ancestors(self, identities: Sequence[Identity]) -> Rows:
        """Those versions' rows with every consumer before this one. Only a direct upstream's
        results are this consumer's to read.

        Each consumer is read before its own upstreams. The other way round, a commit made between
        two reads could pass for one that a later step had already caught up with.
        """
        found = {}
        for name, ancestor in self._config.ancestors.items():
            results = self._results and name in self._config.after
            config = replace(self._config, table=ancestor.table)
            found[name] = Ledger(self._dynamodb, config, results=results).rows(identities)
        return found

    def with_results(self, row: Row) -> Row:
        return Ledger(self._dynamodb, self._config).row(row)

    def _read_batch(self, keys: list[Item], how: Mapping[str, Any]) -> Iterator[Item]:
        """A batch answers 200 and hands back the keys that it skipped. It does so at every 1 MB
        of one partition, which is no throttling, so only an answer with no progress is waited for.
        """
        fruitless = 0
        while keys:
            reply = self._dynamodb.batch_get_item(RequestItems={self._table: {"Keys": keys, **how}})
            yield from reply["Responses"].get(self._table, [])
            skipped = reply.get("UnprocessedKeys", {}).get(self._table, {}).get("Keys", [])
            fruitless = fruitless + 1 if len(skipped) == len(keys) else 0
            if fruitless == _MAX_FRUITLESS_READS:
                raise ClaimCheckError(
                    f"DynamoDB keeps throttling reads of {self._table}; try again"
                )
            if fruitless:
                time.sleep(0.025 * 2**fruitless)
            keys = skipped

    # Finding rows.

    def made_at(self) -> float:
        table = self._dynamodb.describe_table(TableName=self._table)["Table"]
        return float(table["CreationDateTime"].timestamp())

    def size(self) -> int:
        """In bytes. DynamoDB works it out about every six hours."""
        return int(
            self._dynamodb.describe_table(TableName=self._table)["Table"].get("TableSizeBytes", 0)
        )

    def bookmark(self) -> str | None:
        """What the last sweep left here."""
        found = self._read_batch([codec.primary_key(codec.BOOKMARK)], _CONSISTENT)
        return next((codec.plain_values(x).get(codec.BOOKMARK_TEXT) for x in found), None)

    def set_bookmark(self, text: str) -> None:
        # `update` takes a condition, and the last bookmark to be written may stand.
        always = Condition("attribute_exists(#key) OR attribute_not_exists(#key)")
        self.update(codec.BOOKMARK, Update(always, {codec.BOOKMARK_TEXT: text}), blind=True)

    def scan(self) -> Iterator[Row]:
        return self._read("scan")

    def rows_for_key(self, key: str) -> Iterator[Row]:
        """Without those of its files' parts, which only `rows_between` gives."""
        if self._config.each_output_of:
            return self._read("query", KeyCondition=codec.with_key_between(key, " ", BELOW_A_FILE))
        return self._read("query", KeyCondition=codec.with_key(key))

    def rows_between(
        self, key: str, first: str, last: str, *, names: bool = False
    ) -> Iterator[Row]:
        """In order, and with no results. A part's name is as private as those are."""
        wanted = codec.small_attributes(self._config.of_parts) + [codec.PART_NAME] * names
        request = _expressions(
            KeyCondition=codec.with_key_between(key, first, last),
            Projection=Condition(", ".join(f"#{name}" for name in wanted)),
        )
        query = self._dynamodb.get_paginator("query")
        pages = query.paginate(TableName=self._table, **request, **_CONSISTENT)
        return (codec.decode(item, whole=False) for page in pages for item in page["Items"])

    def in_trouble(self, states: Sequence[State], *, throttled: bool = False) -> Iterator[Row]:
        """The rows that are dead or retrying, and perhaps those that are throttled. They all have a
        reason, which an index goes by."""
        reasons = [reason for reason in Reason if reason not in _NO_TROUBLE] if states else []
        reasons += [Reason.THROTTLED] * throttled
        among = codec.state_among([*states, *[State.DEFERRED] * throttled])

        def is_wanted(row: Row) -> bool:
            return row.state in states or (throttled and row.is_throttled)

        def indexed(reason: Reason) -> list[Identity]:
            request = _expressions(KeyCondition=codec.with_reason(reason), Filter=among)
            pages = self._dynamodb.get_paginator("query").paginate(
                TableName=self._table, IndexName=TROUBLE_INDEX, **request
            )
            return [row.identity for page in pages for row in self._decoded(page["Items"])]

        try:
            found = [x for reason in reasons for x in indexed(reason)]
        except ClientError as error:
            # The index is still being built, or the stage is from before there was one.
            if aws_code(error) not in ("ValidationException", "ResourceNotFoundException", *DENIED):
                raise
            yield from filter(is_wanted, self._read("scan", Filter=among))
            return
        for start in range(0, len(found), MAX_BATCH):  # the index lags, so ask the table
            rows = self.rows(found[start : start + MAX_BATCH]).values()
            yield from filter(is_wanted, rows)

    def page_of_loose_ends(
        self, marker: Marker, segment: Segment, written_since: float | None
    ) -> tuple[list[Row], Marker]:
        """Rows that the sweep may have to do something about, and the next marker."""
        wanted = codec.loose_ends(self._config, self._clock(), written_since)
        return self._page(wanted, marker, segment)

    def page_of_final_rows(self, marker: Marker, segment: Segment) -> tuple[list[Row], Marker]:
        """Rows that have no expiry, and the next marker."""
        return self._page(codec.kept_for_ever(), marker, segment)

    def is_a_loose_end(self, row: Row) -> bool:
        return codec.is_a_loose_end(row, self._config, self._clock())

    def _page(
        self, wanted: Condition, marker: Marker, segment: Segment
    ) -> tuple[list[Row], Marker]:
        """This is no consistent read, which halves its price. Read a row again to act on it."""
        request = self._request(Filter=wanted) | {"ConsistentRead": False}
        request |= {"Segment": segment[0], "TotalSegments": segment[1]} if segment[1] > 1 else {}
        request |= {"ExclusiveStartKey": marker} if marker else {}
        page = self._dynamodb.scan(TableName=self._table, **request)
        return list(self._decoded(page["Items"])), page.get("LastEvaluatedKey")

    def _read(self, call: str, **conditions: Condition) -> Iterator[Row]:
        request = self._request(**conditions)
        pages = self._dynamodb.get_paginator(call).paginate(TableName=self._table, **request)
        return (row for page in pages for row in self._decoded(page["Items"]))

    def _request(self, **conditions: Condition) -> dict[str, Any]:
        if not self._results:
            conditions["Projection"] = self._small
        return _expressions(**conditions) | _CONSISTENT

    def _decoded(self, items: Iterable[Item]) -> Iterator[Row]:
        """Those that were searched for. A file's row speaks for its parts."""
        own = (x for x in items if not x["version_id"]["S"].startswith(BELOW_A_FILE))
        rows = (codec.decode(item, whole=self._results) for item in own)
        return (row for row in rows if row.version_id != codec.RATE_ROW)


def _expressions(**by_kind: Condition) -> dict[str, Any]:
    """A request's expressions, with their names and values. DynamoDB refuses any that is empty."""
    parts: dict[str, Any] = {f"{kind}Expression": each.text for kind, each in by_kind.items()}
    names = re.findall(r"#(\w+)", " ".join(parts.values()))
    parts["ExpressionAttributeNames"] = {f"#{name}": name for name in names}
    parts["ExpressionAttributeValues"] = {
        f":{name}": _attribute(value)
        for each in by_kind.values()
        for name, value in each.operands.items()
    }
    return {name: part for name, part in parts.items() if part}


def _attribute(value: Value) -> dict[str, Any]:
    if isinstance(value, bool):
        return {"BOOL": value}
    return {"S": value} if isinstance(value, str) else {"N": str(round(value or 0, 3))}
