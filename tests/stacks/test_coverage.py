"""Which files a consumer takes, and what keeping their order adds to a stack."""

import json
from dataclasses import replace
from datetime import UTC, date, datetime
from types import SimpleNamespace

import pytest

from claimcheck.cdk.options import ConsumerOptions
from tests.stacks.conftest import Template
from tests.stacks.test_construct import CODE, warnings_of
from tests.stacks.test_templates import actions

pytestmark = pytest.mark.usefixtures("synth")  # loading the CDK once is enough
DECEMBER = datetime(2026, 12, 1, tzinfo=UTC)
CONSUMERS = {
    "ordered": {},
    "larger": {"memory_mb": 2048, "max_attempts": 2, "environment": {"A": "b"}},
    "latest": {"versions": "latest"},
    "unordered": {"versions": "unordered"},
    "sheets": {"prefix": "in/", "match": "*.csv", "ignore": "*draft*", "since": "2026-11-01"},
    "europe": {"prefix": "in/", "match": ["in/fr/*", "in/de/*"], "since": date(2026, 12, 1)},
    "step": {"after": ["sheets", "europe"], "ignore": "*/old/*", "since": "2026-01-01"},
    "follower": {"after": ["sheets"]},
}
RATES = {"brisk": 100, "hasty": 101}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    import aws_cdk as cdk

    from claimcheck.cdk import ClaimCheck

    app = cdk.App(outdir=str(folder := tmp_path_factory.mktemp("coverage")))
    stack, other = cdk.Stack(app, "Host"), cdk.Stack(app, "Other")
    claims = ClaimCheck(stack, "Claims", local=True)
    for name, options in CONSUMERS.items():
        claims.add_consumer(name, code=CODE, **options)
    for name, rate in RATES.items():
        claims.add_consumer(name, code=CODE, rate_per_second=rate)
    claims.add_consumer("crew", worker=True, rate_per_second=200)
    claims.add_intake("legacy")
    for name, types in {"idle": ["auto"], "busy": None}.items():
        typed = ClaimCheck(other, name, name=name, types=["auto", "home"], local=True)
        typed.add_consumer("first", worker=True, types=types)
        typed.add_consumer("second", worker=True, after=["first"])
    warnings = warnings_of(app.synth())
    template = Template(folder / stack.template_file)
    return SimpleNamespace(claims=claims, typed=typed, template=template, warnings=warnings)


def test_only_a_consumers_function_may_feed_its_own_queue(made):
    functions = made.template.of_type("Lambda::Function").items()
    loops = {id[:-8]: each["Properties"].get("RecursiveLoop") for id, each in functions}
    never = [f"Claims{name}Function" for name in ("Legacy", "Sweep")]
    assert sorted(name for name, loop in loops.items() if loop is None) == never
    assert set(loops.values()) == {None, "Allow"}


def test_an_unordered_consumer_has_none_of_the_permissions_that_order_needs(made):
    ordered, unordered = (made.template[f"Claims{x}FunctionRole"] for x in ("Ordered", "Unordered"))
    needed = {"ssm:GetParameter"}
    assert actions(ordered) - actions(unordered) == needed


def test_a_function_is_deployed_after_the_date_of_its_coverage(made):
    template = made.template
    function = template.resources[template.id("ClaimsOrderedFunction")]
    assert template.id("ClaimsOrderedCoverage") in function["DependsOn"]


def test_only_the_coverage_is_in_the_parameter_that_dates_it(made):
    value = {x: made.template[f"Claims{x.capitalize()}Coverage"]["Value"] for x in CONSUMERS}
    assert value["ordered"] == value["larger"] == value["latest"] == value["unordered"]
    assert json.loads(value["sheets"]) == {
        "prefix": "in/",
        "match": [["*.csv"]],
        "ignore": ["*draft*"],
        "since": datetime(2026, 11, 1, tzinfo=UTC).timestamp(),
        "after": [],
    }


@pytest.mark.parametrize(
    ("key", "takers"),
    [
        ("in/fr/a.csv", "ordered sheets europe step follower"),
        ("in/us/a.csv", "ordered sheets follower"),
        ("in/fr/a.pdf", "ordered europe"),
        ("out/fr/a.csv", "ordered"),
        ("in/fr/draft.csv", "ordered europe"),
        ("in/fr/old/a.csv", "ordered sheets europe follower"),
        ("in/fr/a.csv.filepart", ""),
        ("in/fr/_temporary/a.csv", "sheets follower"),  # its own `ignore` replaces the default
    ],
)
def test_a_step_takes_only_what_all_its_upstreams_take(made, key, takers):
    configs = {x: made.claims.consumers[x].config for x in ["ordered", *list(CONSUMERS)[4:]]}
    assert [x for x, config in configs.items() if config.covers(key, DECEMBER)] == takers.split()


def test_the_default_coverage_has_the_text_that_was_released(made):
    """Any other text would date it anew, and a check that was lost before would not be owed."""
    assert made.template["ClaimsOrderedCoverage"]["Value"] == (
        '{"prefix":"","match":[],"ignore":["*._COPYING_","*.filepart","*/_temporary/*",'
        '"_temporary/*"],"since":0.0,"after":[]}'
    )


def test_a_token_rules_no_key_out():
    import aws_cdk as cdk

    from claimcheck.cdk.validation import covers_nothing

    token = cdk.Aws.REGION
    assert not covers_nothing(token, [["eu-*"]], [])
    assert not covers_nothing("", [[f"*.{token}"], ["*.csv"]], [])
    assert covers_nothing(token, [["*.pdf"], ["*.csv"]], [])


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"match": "*.csv.tmp", "ignore": []}, "a.csv.tmp"),
        ({"match": "*.csv.tmp", "ignore": "*.filepart"}, "a.csv.tmp"),
        ({"match": ["*.csv.tmp", "*.csv"]}, "a.csv"),
        ({"match": "*.tmp"}, "a.tmp"),
        ({"match": "*.*.part"}, "backup.001.part"),
        ({"match": "*.csv.tmp*"}, "a.csv.tmpl"),
        ({"match": "*/.csv.tmp"}, "a/.csv.tmp"),
        ({"match": ".in.*"}, ".in.box/a.csv"),
        ({"match": "*/.spark-staging*"}, "a/.spark-staging.log"),
        ({"match": "*.rsync-partial/*"}, "old.rsync-partial/a.csv"),
        ({"prefix": "a.csv.tmp"}, "a.csv.tmp/b.csv"),
    ],
)
def test_a_consumer_that_can_run_is_not_refused_for_temporary_names(made, options, key):
    chosen = ConsumerOptions("near", **options).inheriting({})
    assert replace(made.claims.consumers["ordered"].config, **chosen.coverage([])).covers(key)


def test_a_rate_that_a_function_is_unlikely_to_reach_is_warned_of(made):
    (warning,) = [each for each in made.warnings if "unreachable-rate" in each]
    assert "hasty is unlikely to reach rate_per_second=101" in warning


def test_a_step_starts_no_earlier_than_its_latest_upstream(made):
    assert made.claims.consumers["step"].config.since == DECEMBER.timestamp()


def test_a_stage_with_no_types_awaits_no_tag_and_refuses_a_type(made):
    assert {each.config.types for each in made.claims.consumers.values()} == {None}
    with pytest.raises(ValueError, match="the stage lists none"):
        made.claims.add_consumer("typed", code=CODE, types=["auto"])
    with pytest.raises(ValueError, match="the stage lists no types"):
        made.claims.add_intake("typed", type="auto")
    with pytest.raises(ValueError, match="type is None"):
        made.typed.add_intake("untyped")


def test_a_type_that_no_consumer_takes_is_warned_of(made):
    (warning,) = [each for each in made.warnings if "idle-types" in each]
    assert "No consumer takes the type home," in warning


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"versions": "orderd"}, "did you mean 'ordered'"),
        ({"versions": None}, "versions is None"),
        ({"match": ""}, "match is ''"),
        ({"match": "/in/*"}, "match is '/in/"),
        ({"match": ["*.csv", 1]}, "match is"),
        ({"match": "prices*.csv", "prefix": "in/"}, "whole key, which starts with 'in/'"),
        ({"after": ["sheets"], "match": "*/_SUCCESS"}, "never run.*only keys that sheets took"),
        ({"rate_per_second": 200, "max_concurrency": 2}, "max_concurrency is 2.*at least 5"),
        ({"match": "*.csv.tmp"}, r"only temporary names.*ignore=\[\]$"),
        ({"match": ["in/*.CSV.part", "*.crdownload"]}, "only temporary names"),
        ({"match": "*/.rsync-partial/*.csv"}, "only temporary names"),
        ({"match": "in/.in.march.csv"}, "only temporary names"),
        ({"prefix": "in/.aws-datasync/"}, "prefix=.*only temporary names"),
        ({"after": ["ordered"], "match": "*.csv.tmp"}, r"ignore=\[\] to it and to ordered"),
        ({"ignore": None}, "ignore is None"),
        ({"ignore": [""]}, "ignore is"),
        ({"since": "01/12/2026"}, "since is '01/12/2026'.*year first"),
        ({"since": "2026-13-01"}, "since is"),
    ],
)
def test_a_wrong_option_is_refused_and_leaves_nothing_behind(made, options, says):
    before = len(made.claims.node.children)
    with pytest.raises(ValueError, match=says):
        made.claims.add_consumer("wrong", code=CODE, **options)
    assert len(made.claims.node.children) == before
