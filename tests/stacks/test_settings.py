import pytest

pytestmark = pytest.mark.usefixtures("synth")  # loading the CDK once is enough


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"alarm_emial": "a@example.com"}, "'alarm_emial'.*did you mean 'alarm_email'"),
        ({"kms": "true"}, "kms is 'true'"),
        ({"types": "auto"}, "types is 'auto'"),
        ({"types": ["Auto"]}, "types is"),
        ({"alarm_email": "ops"}, "alarm_email is"),
        ({"model_id": "*"}, "model_id is"),
        ({"retention_days": True}, "retention_days is"),
        ({"noncurrent_days": 0}, "noncurrent_days is 0"),
        ({"noncurrent_days": 1, "unfinished_days": 17}, "unfinished_days is 17.*outlive its pay"),
        ({"unfinished_days": -1}, "unfinished_days is -1"),
        ({"unfinished_days": 3651}, "unfinished_days is 3651"),
        ({"unfinished_days": "365"}, "unfinished_days is '365'"),
        ({"ledger_ttl_days": 51}, "ledger_ttl_days is 51"),
        ({"queue_retention_days": 3}, "queue_retention_days is 3"),
        ({"queue_retention_days": 14}, "queue_retention_days is 14"),
        ({"dlq_retention_days": 4}, "dlq_retention_days is 4"),
        ({"log_retention_days": 45}, "log_retention_days is 45"),
        ({"context": {"stage": "prdo"}}, "stage is 'prdo'"),
        ({"context": {"name": "My App"}}, "name is 'My App'"),
        ({"context": {"kms": "true"}}, "kms belongs in cdk.json"),
        ({"context": {"stages": "{dev"}}, "context.stages"),
        ({"types": ["home"]}, "damage-assessment.*a type is 'auto'"),
        ({"tag_wait_seconds": 3600}, "damage-assessment.*receives"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(synth, settings, says):
    with pytest.raises(ValueError, match=says):
        synth(**settings)


@pytest.fixture(scope="module")
def claims(tmp_path_factory):
    """One serves every refusal."""
    from aws_cdk import App, Stack

    from claimcheck.cdk import ClaimCheck

    stack = Stack(App(outdir=str(tmp_path_factory.mktemp("refusals"))), "Host")
    made = ClaimCheck(stack, "Claims", types=["auto", "home"], local=True)
    made.add_consumer("damage-assessment", code="functions/archive")
    return made


@pytest.mark.parametrize(
    ("name", "options", "says"),
    [
        ("archiv", {}, "archiv does not exist. Did you mean 'functions/archive'"),
        ("archive", {"types": ["atuo"]}, "'atuo'.*did you mean 'auto'"),
        ("archive", {"types": "auto"}, "types is 'auto'"),
        ("archive", {"types": []}, r"types is \[\]"),
        ("archive", {"prefix": "/claims"}, "prefix is"),
        ("archive", {"timeout_seconds": 6}, "timeout_seconds is 6.*from 7"),
        ("archive", {"timeout_seconds": 901}, "timeout_seconds is 901"),
        ("archive", {"max_concurrency": 1}, "max_concurrency is 1"),
        ("archive", {"environment": {"N": 1}}, r"environment\['N'\]"),
        ("archive", {"output_cold_after_days": 30}, "output is False"),
        ("sweep", {}, "name is 'sweep'"),
        ("damage-assessment", {}, "unique"),
    ],
)
def test_a_wrong_consumer_is_refused_by_name(claims, name, options, says):
    with pytest.raises(ValueError, match=says):
        claims.add_consumer(name, code=f"functions/{name.replace('-', '_')}", **options)
