"""What `folder`, `complete_when` and `each_output_of` accept, refuse and pass on."""

import pytest

from claimcheck import consumer, testing
from claimcheck.model.errors import SettingsError

DROPS = {"folder": "drops/*/", "complete_when": "_SUCCESS"}


@consumer
def nothing(claim):
    pass


@pytest.fixture
def stage():
    stage = testing.Stage(retention_days=None, types=["a", "b"])
    for name, options in {
        "plain": {},
        "elsewhere": {"prefix": "other/"},
        "shallow": {"match": "inbox/*.csv"},
        "index": {"versions": "mirror"},
        "split": {"output": True, "prefix": "docs/", "types": ["a"]},
        "embed": {"each_output_of": "split", "output": True},
        "load": DROPS | {"output": True},
        "tell": {"after": ["load"]},
        "other-marker": DROPS | {"complete_when": "DONE"},
    }.items():
        stage.add_consumer(name, nothing, **options)
    return stage


def config_of(stage, name):
    return stage._deployment.configs[name]


@pytest.mark.variations
@pytest.mark.parametrize(
    ("options", "says"),
    [
        *((DROPS | {"folder": x}, "folder is .*whole folders") for x in ("", 3, ["drops/"])),
        *((DROPS | {"folder": x}, "as a key does") for x in ("/a/", "s3://b/a/", "./a/", "/")),
        *((DROPS | {"folder": x}, "only wildcard") for x in ("a/**/", "a/?/", "[ab]/", "{day}/")),
        (DROPS | {"folder": "drops/*.csv"}, "End it with / .* or choose files with match"),
        (DROPS | {"folder": "${Token[TOKEN.1]}/*/"}, "with no token"),
        (DROPS | {"folder": "เคลม/*/"}, "Latin-1"),
        *(
            (DROPS | {"complete_when": x}, "complete_when is .*such as '_SUCCESS'")
            for x in (None, "", "*.done", "meta/done", True)
        ),
        ({"complete_when": "_SUCCESS"}, "complete_when is .*given with folder"),
        (DROPS | {"prefix": "drops/"}, "prefix is .*left out with folder"),
        (DROPS | {"types": ["a"]}, "types is .*left out with folder"),
        (DROPS | {"versions": "ordered"}, "versions is .*left out with folder"),
        (DROPS | {"each_output_of": "split"}, "each_output_of is .*left out with folder"),
        (DROPS | {"after": ["plain", "index"]}, "must all be mirrors, or none"),
        (DROPS | {"after": ["elsewhere"]}, "only keys that start with 'other/'"),
        (DROPS | {"after": ["shallow"]}, "could never run"),
        (DROPS | {"match": "inbox/*"}, "could never run"),
        (DROPS | {"max_attempts": "many"}, "max_attempts is 'many'"),
        ({"after": ["load", "plain"]}, "Move plain to the after of"),
        ({"after": ["plain", "tell"]}, "Move plain to the after of"),
        ({"after": ["tell", "other-marker"]}, "differ in folder or complete_when"),
        *(
            ({"after": ["tell"]} | x, f"{next(iter(x))} is .*left out, since a step after tell")
            for x in (
                DROPS,
                {"match": "*"},
                {"ignore": []},
                {"since": "2026-01-01"},
                {"versions": "latest"},
            )
        ),
        ({"each_output_of": "spilt"}, "each_output_of names the unknown.*did you mean 'split'"),
        ({"each_output_of": ["split"]}, "one consumer's name"),
        ({"each_output_of": "plain"}, "Give plain output=True"),
        ({"each_output_of": "embed"}, "Add a step after embed"),
        ({"each_output_of": "load"}, "Name a consumer of files"),
        ({"each_output_of": "split", "after": ["plain"]}, "after is .*Give it to split"),
        ({"each_output_of": "split", "prefix": "docs/"}, "prefix is .*inherited from split"),
        ({"each_output_of": "split", "versions": "mirror"}, "only after other mirrors"),
    ],
)
def test_a_refusal_names_the_setting_and_the_way_out(stage, options, says):
    with pytest.raises(SettingsError, match=says):
        stage.add_consumer("last", nothing, **options)


def test_a_folder_is_refused_where_the_stage_deletes_finished_payloads():
    with pytest.raises(SettingsError, match=r"delete_after_done_hours is 0.*left out with folder"):
        testing.Stage(delete_after_done_hours=0).add_consumer("load", nothing, **DROPS)


@pytest.mark.variations
@pytest.mark.parametrize(
    ("given", "pattern", "prefix"),
    [
        ("drops/*", "drops/*/", "drops/"),
        ("inbox", "inbox/", "inbox/"),
        ("*/day=*/", "*/day=*/", ""),
        ("out/run-*.parquet/", "out/run-*.parquet/", "out/run-"),
    ],
)
def test_a_pattern_is_spelled_out_and_passed_on_to_steps(stage, given, pattern, prefix):
    stage.add_consumer("first", nothing, **DROPS | {"folder": given}, after=["plain"])
    stage.add_consumer("second", nothing, after=["first"])
    for config in (config_of(stage, "first"), config_of(stage, "second")):
        assert (config.folder, config.complete_when, config.prefix) == (pattern, "_SUCCESS", prefix)


def test_parts_inherit_as_any_step_does(stage):
    stage.add_consumer("last", nothing, each_output_of="split", after=["split"])
    for config in (config_of(stage, "embed"), config_of(stage, "last")):
        assert (config.prefix, config.types, list(config.after)) == ("docs/", ["a"], ["split"])


@pytest.mark.variations
@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        (DROPS, 900),
        (DROPS | {"worker": True}, 900),
        (DROPS | {"max_payload_bytes": 10**10}, 900),
        (DROPS | {"timeout_seconds": 60}, 60),
        (DROPS | {"max_attempts": 96}, 432),  # or its queue would allow too few receives
        ({"after": ["load"]}, 60),
        ({"each_output_of": "split"}, 60),
    ],
)
def test_only_a_folders_first_consumer_gets_a_longer_timeout(stage, options, seconds):
    stage.add_consumer("last", nothing, **options)
    assert config_of(stage, "last").timeout_seconds == seconds


@pytest.mark.slow
def test_a_redeploy_reaches_the_steps_of_folders_and_parts(stage):
    stage.redeploy("load", folder="nightly/*")
    stage.redeploy("tell", max_attempts=3)
    stage.redeploy("split", prefix="papers/")
    stage.redeploy("embed", max_concurrency=4)
    assert config_of(stage, "tell").folder == "nightly/*/"
    assert config_of(stage, "embed").prefix == "papers/"
    with pytest.raises(SettingsError, match=r"consumer 'embed'.*Give split output=True"):
        stage.redeploy("split", output=False)
    stage.redeploy("load", folder=None, complete_when=None)
    assert (config_of(stage, "tell").folder, config_of(stage, "load").timeout_seconds) == (None, 60)
