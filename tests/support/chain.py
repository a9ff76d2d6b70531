"""Several consumers on one rig, with the test carrying each announcement to those after it."""

import json
from dataclasses import replace

from claimcheck import consumer
from claimcheck.ledger.table import Ledger
from claimcheck.model.config import describe_upstreams


class Chain:
    def __init__(self, rig, **after):
        self.rig, self.configs, self.handlers = rig, {}, {}
        self.runs = dict.fromkeys(after, 0)
        self.events, self.unread = [], []
        first = rig.config
        for name, upstreams in after.items():
            rig.config = self.configs[name] = replace(
                first,
                name=name,
                table=rig.add_ledger(f"ledger-{name}"),
                output_bucket=rig.add_bucket(f"outputs-{name}"),
                queue_url=rig.add_queue(name),
                dlq_url=rig.add_queue(f"{name}-dlq"),
                types=None if upstreams else ["auto"],
                after=describe_upstreams([self.configs[x] for x in upstreams]),
                announce=True,
            )
            rig.publish()
            self.handlers[name] = consumer(lambda claim, name=name: self._handle(name, claim))
        rig.intercepts["PutEvents"] = self.put_events

    def _handle(self, name, claim):
        self.runs[name] += 1
        inputs = ",".join(each.open("out").read().decode() for each in claim.upstream.values())
        claim.write_output("out", text := f"{name}{self.runs[name]}({inputs})")
        return text

    def put_events(self, call, parameters):
        (entry,) = parameters["Entries"]
        event = {"source": entry["Source"], "detail-type": entry["DetailType"]}
        event |= {"time": "2026-01-01T00:00:00Z", "detail": json.loads(entry["Detail"])}
        self.events.append(event)
        self.unread.append(event)
        return {"FailedEntryCount": 0, "Entries": [{"EventId": "1"}]}

    def use(self, name):
        self.rig.config = self.configs[name]
        self.rig.configure()
        self.rig.ledger = Ledger(self.rig.dynamodb, self.rig.config)

    def deliver(self, name, event, handler=None):
        self.use(name)
        return self.rig.deliver(handler or self.handlers[name], event)

    def upload(self, **options):
        event = self.rig.put(**options)
        for name, config in self.configs.items():
            if not config.after:
                self.deliver(name, event)
        return event

    def flow(self):
        """Delivers what the operator queued, and every announcement, until none is left."""
        for name, config in self.configs.items():
            for each in self.rig.sqs.receive_message(QueueUrl=config.queue_url).get("Messages", []):
                assert self.deliver(name, each["Body"])
        while self.unread:
            event = self.unread.pop(0)
            for name, config in self.configs.items():
                if (
                    event["detail-type"] == "Claim Done"
                    and event["detail"]["consumer"] in config.after
                ):
                    assert self.deliver(name, event)

    def statuses(self):
        return {x["consumer"]: x for x in self.rig.cli("status", "a", "--json", expect=None).items}
