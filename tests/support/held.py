"""A stage that is upgraded while it holds every kind of unfinished claim.

The stage in memory and the emulator share this. Each gives a `site`, which has `cli`, `calls`,
`repeat_checks`, and `until`, which lets the stage run until a key's versions are in some states.
"""

import json

SETTINGS = {"retry_base_seconds": 3, "retry_max_seconds": 3}
CONSUMERS = {
    "work": {"prefix": "work/", "max_attempts": 90},
    "paced": {"prefix": "paced/", "rate_per_second": 0.02},
    "extract": {"prefix": "chain/"},
    "pay": {"after": ["extract"]},
}
# By consumer and key, each version's payload and the state that it is left in, oldest first.
HELD = {
    ("work", "work/done"): {"done": "done"},
    ("work", "work/dead"): {"dead": "dead"},
    ("work", "work/deferred"): {"deferred": "deferred"},
    ("work", "work/answered"): {"answered": "deferred"},
    ("pay", "chain/done"): {"done": "done"},
    ("pay", "chain/line"): {"deferred": "deferred", "second": "waiting"},
    ("work", "work/line"): {"retrying": "retrying", "second": "waiting", "third": "waiting"},
    ("work", "work/dying"): {"dying": "retrying"},
    ("paced", "paced/first"): {"first": "done"},
    ("paced", "paced/limited"): {"limited": "deferred"},
}
# The only calls that the new release may make, each with its note and its answer.
GOES_ON = {
    "work retrying": ["job for retrying", None],
    "work second": [None, None],
    "work third": [None, None],
    "work answered": ["job for answered", "early"],
    "work deferred": ["job for deferred", "late"],
    "work dead": ["job for dead", None],
    "work dying": [None, None],
    "paced limited": [None, None],
    "pay deferred": ["job for deferred", "late"],
    "pay second": [None, None],
}


def options_of(name, release):
    return CONSUMERS[name] | {"environment": {"CONSUMER": name, "RELEASE": release}}


def calls_in(lines):
    return [json.loads(line) for line in lines if line.startswith('{"called"')]


def by_name(calls, release):
    return {each["called"]: each for each in calls if each["release"] == release}


def assert_each_is_listed(site):
    """The old release put every reason in the index, and today's puts only those of trouble."""
    for state in ("dead", "retrying", "deferred"):
        listed = site.cli("list", f"--state={state}", "--json").items
        left_so = [place for place, own in HELD.items() if state in own.values()]
        assert sorted((x["consumer"], x["key"]) for x in listed) == sorted(left_so), state


def assert_each_goes_on(site):
    """For a stage that now runs today's code, with its outage over."""
    before = by_name(site.calls(), "old")
    site.until("work", "work/line", ["done"] * 3)
    site.until("work", "work/answered", ["done"])
    site.until("work", "work/dying", ["dead"])
    site.until("paced", "paced/limited", ["done"])
    letters = site.cli("dlq", "list", "--json").items
    assert [(x["key"], x["detail"], x["stale"]) for x in letters] == [
        ("work/dead", "told to be dead", False),
        ("work/dying", "told to be dying", False),
    ]

    # What waits or is dead stays so, and what is done stays done, whatever spare checks come.
    site.repeat_checks()
    waiting = {"work deferred", "work dead", "work dying", "pay deferred", "pay second"}
    assert by_name(site.calls(), "new").keys() == GOES_ON.keys() - waiting

    for name in ("work deferred", "pay deferred"):
        assert site.cli("wake", before[name]["token"], '--answer="late"').code == 0
    assert len(site.cli("dlq", "redrive", "--consumer=work", "--json").items) == 2
    for (name, key), versions in HELD.items():
        site.until(name, key, ["done"] * len(versions))
    site.repeat_checks()

    after = [each for each in site.calls() if each["release"] == "new"]
    assert sorted(each["called"] for each in after) == sorted(GOES_ON)
    assert {x["called"]: [x["note"], x["answer"]] for x in after} == GOES_ON
    for each in (each for each in after if each["called"] in before):
        for field in ("token", "idempotency_key"):
            assert each[field] == before[each["called"]][field], each
    for line in (["work retrying", "work second", "work third"], ["pay deferred", "pay second"]):
        assert [each["called"] for each in after if each["called"] in line] == line
    assert site.cli("reconcile", "--older-than=0", "--json").items == []
