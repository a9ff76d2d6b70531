"""`ClaimCheck` in stacks that are not ours."""

import json
import re
from types import SimpleNamespace

import pytest

from claimcheck.model import letters
from claimcheck.model.config import CONFIG_VARIABLE, HANDLER_VARIABLE
from tests.support.docs import ROOT, block, write_block
from tests.support.projects import HANDLER, write

pytestmark = pytest.mark.usefixtures("synth")  # loading the CDK once is enough
CODE = "functions/archive"


@pytest.fixture
def host(tmp_path):
    import aws_cdk as cdk
    from cdk_nag import AwsSolutionsChecks

    from claimcheck.cdk import ClaimCheck
    from tests.stacks.conftest import Template

    app = cdk.App(outdir=str(tmp_path), context={"kms": "the host's own", "name": "Not Ours"})
    cdk.Validations.of(app).add_plugins(AwsSolutionsChecks(app))
    stack = cdk.Stack(app, "Host")

    def synth(*stacks):
        app.synth()
        return [Template(tmp_path / each.template_file) for each in stacks or [stack]]

    def add(scope=stack, id="Claims", **given):
        return ClaimCheck(scope, id, **{"types": ["invoice"], "local": True} | given)

    return SimpleNamespace(cdk=cdk, app=app, stack=stack, add=add, synth=synth)


def test_things_that_exist_are_used_and_the_bucket_is_left_alone(host):
    cdk, stack = host.cdk, host.stack
    bucket = cdk.aws_s3.Bucket.from_bucket_name(stack, "Bucket", "theirs")
    key = cdk.aws_kms.Key(stack, "Key", enable_key_rotation=True)
    topic = cdk.aws_sns.Topic(stack, "Pager", enforce_ssl=True)
    service = cdk.aws_iam.ServicePrincipal("lambda.amazonaws.com")
    role = cdk.aws_iam.Role(stack, "Role", assumed_by=service)
    claims = host.add(bucket=bucket, encryption_key=key, alarm_topic=topic)
    read = claims.add_consumer("read", code=CODE, role=role)
    assert (claims.bucket, claims.alarm_topic, claims.consumers) == (bucket, topic, {"read": read})
    (template,) = host.synth()
    assert not template.of_type("S3::Bucket") | template.of_type("S3::BucketPolicy")
    assert [len(template.of_type(x)) for x in ("KMS::Key", "SNS::Topic")] == [1, 1]
    assert "cloudwatch.amazonaws.com" in json.dumps(template["PagerPolicy"])
    assert "events.amazonaws.com" in json.dumps(template["Key"])
    assert template["ClaimsReadFunction"]["Role"] == template.arn("Role")
    assert template["ClaimsReadFunctionAccess"]["Roles"] == [{"Ref": template.id("Role")}]
    assert read.config.ledger_ttl_days is None


@pytest.mark.parametrize("nested", [False, True])
def test_references_point_only_at_the_stages_stack(host, nested):
    cdk = host.cdk
    other = cdk.NestedStack(host.stack, "More") if nested else cdk.Stack(host.app, "More")
    claims = host.add(kms=True)
    claims.add_consumer("read", code=CODE, output=True, scope=other)
    claims.grant_upload(cdk.aws_iam.User(other, "Uploader"))
    claims.grant_operate(cdk.aws_iam.User(host.stack, "Near"))
    claims.grant_operate(cdk.aws_iam.User(other, "Far"))
    home, more = host.synth(host.stack, other)
    assert "ImportValue" not in json.dumps(home.json)
    assert (len(home.of_type("SQS::Queue")), len(more.of_type("SQS::Queue"))) == (0, 2)
    assert len(more["Far"]["ManagedPolicyArns"]) == 2
    assert len(more["claimcheckdevSharedOperator"]["Users"]) == 1
    # Kept, it would stay attached, and that user could not be deleted.
    assert "DeletionPolicy" not in more.resources[more.id("claimcheckdevSharedOperator")]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """One app in which the host adds things of its own, late and from other stacks."""
    import aws_cdk as cdk
    from aws_cdk import aws_events_targets as targets
    from aws_cdk import aws_iam as iam
    from cdk_nag import AwsSolutionsChecks

    from claimcheck.cdk import ClaimCheck
    from tests.stacks.conftest import Template

    app = cdk.App(outdir=str(folder := tmp_path_factory.mktemp("mixed")))
    cdk.Validations.of(app).add_plugins(AwsSolutionsChecks(app))
    home, more = cdk.Stack(app, "Home"), cdk.Stack(app, "More")
    topic = cdk.aws_sns.Topic(home, "Pager")
    cdk.Validations.of(topic).acknowledge(
        cdk.Acknowledgment(id="AwsSolutions-SNS3", reason="Theirs")
    )
    claims = ClaimCheck(home, "Claims", types=["invoice"], local=True, alarm_topic=topic)
    role = iam.Role(home, "Role", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"))
    migration = cdk.CfnWaitConditionHandle(home, "Migration")
    for name, given in {"own": None, "lent": role}.items():
        consumer = claims.add_consumer(name, code=CODE, role=given)
        consumer.function.node.add_dependency(migration)
    consumer.on_dead("Dead", target=targets.SnsTopic(topic))
    claims.grant_operate(iam.Group.from_group_name(home, "Group", "on-call"))
    claims.grant_erase(iam.User.from_user_name(home, "User", "ann"))
    worker = claims.add_consumer("work", worker=True, role=role, scope=more)
    claims.grant_work(iam.User(home, "Machine"))
    # Neither may make a cycle, or a finding of cdk-nag.
    for stack in (home, more):
        worker.grant_wake(iam.Role(stack, "Waker", assumed_by=iam.AccountRootPrincipal()))
    worker.on_done("Done")
    worker.add_environment("CFG", home.to_json_string({"topic": topic.topic_name}))
    worker.add_environment("PROMPT", 'Dear "{{name}}"')
    assembly = app.synth()
    return SimpleNamespace(
        home=Template(folder / home.template_file),
        more=Template(folder / more.template_file),
        worker=worker,
        warnings=warnings_of(assembly),
    )


def warnings_of(assembly):
    said = (str(each.entry.data) for stack in assembly.stacks for each in stack.messages)
    return [each for each in said if "[ack: claimcheck:" in each]


def test_alarms_can_publish_to_a_topic_that_gets_its_policy_later(mixed):
    statements = mixed.home["PagerPolicy"]["PolicyDocument"]["Statement"]
    services = sorted(each["Principal"]["Service"] for each in statements)
    assert services == ["cloudwatch.amazonaws.com", "events.amazonaws.com"]


def test_a_workers_variables_come_out_of_its_parameter_as_they_went_in(mixed):
    _, parts = mixed.more["claimcheckdevWorkParameter"]["Value"]["Fn::Join"]
    text = "".join(part if isinstance(part, str) else "x" for part in parts)
    assert json.loads(text)["environment"] == {"CFG": '{"topic":"x"}', "PROMPT": 'Dear "{{name}}"'}
    assert "{{" not in text
    with pytest.raises(ValueError, match=r"environment\['PORT'\] is 8080"):
        mixed.worker.add_environment("PORT", 8080)


def test_an_imported_group_or_user_gets_the_policies_of_every_stack(mixed):
    for template, scope in ((mixed.home, "Claims"), (mixed.more, "claimcheckdev")):
        assert template[f"{scope}SharedOperator"]["Groups"] == ["on-call"]
        assert template[f"{scope}SharedEraser"]["Users"] == ["ann"]


def test_a_function_waits_for_what_the_host_says_and_for_its_access(mixed):
    home = mixed.home
    own, lent = (home.resources[home.id(f"Claims{x}Function")] for x in ("Own", "Lent"))
    assert own["DependsOn"] == [home.id("ClaimsOwnCoverage"), "Migration"]
    lents = [home.id(f"ClaimsLent{x}") for x in ("Coverage", "FunctionAccess")]
    assert lent["DependsOn"] == [*lents, "Migration"]


def test_a_worker_in_another_stack_can_use_the_stages_identities(mixed):
    assert "ImportValue" not in json.dumps(mixed.home.json)
    policies = [each["Properties"] for each in mixed.more.of_type("IAM::Policy").values()]
    waking = [each for each in policies if "dynamodb:ReturnValues" in json.dumps(each)]
    assert len(waking) == 2
    policies = [*(x for x in policies if x not in waking), mixed.more["claimcheckdevWork"]]
    assert sorted(kind for x in policies for kind in ("Roles", "Users") if kind in x) == [
        "Roles",
        "Users",
    ]
    for policy in map(json.dumps, policies):
        assert all(x in policy for x in ("sqs:ReceiveMessage", "events:PutEvents"))


def test_only_a_quota_that_is_passed_is_warned_of(host, mixed):
    assert mixed.warnings == []
    cdk, claims = host.cdk, host.add(alarm_email="ops@example.com")
    service = cdk.aws_iam.ServicePrincipal("lambda.amazonaws.com")
    role = cdk.aws_iam.Role(host.stack, "Role", assumed_by=service)
    for number in range(10):
        scope = cdk.Stack(host.app, f"More{number}")
        claims.add_consumer(f"w{number}", worker=True, role=role, scope=scope)
    claims.add_consumer("read", code=CODE).add_environment("PROMPT", "x" * 3600)
    claims.consumers["w0"].add_environment("PROMPT", "x" * 3600)
    claims.grant_operate(cdk.aws_iam.User(host.stack, "OnCall"))  # a role holds twice as many
    warnings = warnings_of(host.app.synth())
    expected = [
        "operator needs 11 managed policies",
        "characters of inline policies",
        "The environment of the consumer read",
        "The parameter /claimcheck/claimcheck/dev/consumers/w0",
    ]
    assert [x for x in expected if not any(x in each for each in warnings)] == []
    assert len(warnings) == len(expected)


@pytest.mark.parametrize("told", ["nobody", "another topic", "email", "subscriber", "own topic"])
def test_alarms_that_reach_nobody_are_warned_of(host, told):
    sns = host.cdk.aws_sns
    theirs = sns.Topic(host.stack, "Pager", enforce_ssl=True)
    given = {"email": {"alarm_email": "ops@example.com"}, "own topic": {"alarm_topic": theirs}}
    claims = host.add(**given.get(told, {}))
    if topic := {"subscriber": claims.alarm_topic, "another topic": theirs}.get(told):
        email = {"protocol": sns.SubscriptionProtocol.EMAIL, "endpoint": "ops@example.com"}
        sns.Subscription(host.cdk.Stack(host.app, "OnCall"), "Email", topic=topic, **email)
    warned = [x for x in warnings_of(host.app.synth()) if "The alarms reach nobody" in x]
    assert len(warned) == (told in ("nobody", "another topic"))


def test_a_short_noncurrent_days_needs_only_enough_unfinished_days_to_outlast_a_check(host):
    host.add(noncurrent_days=1, unfinished_days=18)
    (template,) = host.synth()
    _, rule, _ = template["ClaimsStoragePayloads"]["LifecycleConfiguration"]["Rules"]
    assert rule["NoncurrentVersionExpiration"] == {"NoncurrentDays": 19}


def test_a_full_stack_names_the_way_out(host):
    claims = host.add()
    for number in range(470):
        host.cdk.CfnWaitConditionHandle(host.stack, f"Theirs{number}")
    claims.add_consumer("read", code=CODE)
    with pytest.raises(RuntimeError, match=r"has 5\d\d resources.*scope=other_stack"):
        host.synth()


@pytest.mark.scale
def test_a_stack_holds_as_many_consumers_as_the_manual_says(host):
    manual = (ROOT / "docs/reference/construct.md").read_text()
    (count,) = re.findall(r"500 resources hold about (\d+) consumers", manual)
    claims = host.add()
    for number in range(int(count)):
        claims.add_consumer(f"c{number}", code=CODE)
    (template,) = host.synth()
    assert len(template.resources) > 500 - 19  # so there is no room for one more


def as_deployed(value, template, stack):
    """With each reference as long as CloudFormation's generated names can make it."""
    match value:
        case {"Fn::Join": [separator, parts]}:
            return separator.join(as_deployed(parts, template, stack))
        case {"Fn::GetAtt": [id, _]}:
            name = f"{stack}-{id}-1234567890123"
            where = "ap-southeast-1:123456789012"
            return {
                "AWS::S3::Bucket": f"arn:aws:s3:::{name[:63]}",
                "AWS::SQS::Queue": f"arn:aws:sqs:{where}:{name[:80]}",
                "AWS::Logs::LogGroup": f"arn:aws:logs:{where}:log-group:{name}:*",
            }.get(template.resources[id]["Type"], f"arn:aws:dynamodb:{where}:table/{name}")
        case {"Ref": id}:
            return "x" * (14 if id.startswith("AWS::") else 36)
        case dict():
            return {name: as_deployed(each, template, stack) for name, each in value.items()}
        case list():
            return [as_deployed(each, template, stack) for each in value]
    return value


@pytest.mark.scale
def test_forty_consumers_with_long_names_stay_within_iams_quotas(host):
    stacks = [host.cdk.Stack(host.app, f"company-billing-production-{n}") for n in "ab"]
    claims = host.add(stacks[0], name="company-billing", stage="production", kms=True)
    for number in range(40):
        name = f"normalize-invoice-lines-{number}"
        claims.add_consumer(name, code=CODE, output=True, scope=stacks[number % 2])
    sizes = {"Operate": [], "Sweep": [], "Upload": [], "Erase": []}
    for stack, template in zip(stacks, host.synth(*stacks), strict=True):
        for policy in template.of_type("IAM::ManagedPolicy").values():
            document = as_deployed(policy["Properties"]["PolicyDocument"], template, stack.node.id)
            purpose = policy["Properties"]["Description"].split()[0]
            sizes[purpose].append(len(json.dumps(document, separators=(",", ":"))))
    assert all(0 < len(each) <= 10 and max(each) <= 6144 for each in sizes.values()), sizes


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({"types": "invoice"}, "types is 'invoice'"),
        ({"retention_day": 3}, "did you mean 'retention_days'"),
        ({"model_id": "a.b"}, "a setting is 'model_id'"),
        ({"bucket": object(), "retention_days": 9}, "never changed"),
        ({"bucket": object(), "unfinished_days": 90}, "unfinished_days is 90.*never changed"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(host, given, says):
    with pytest.raises(ValueError, match=says):
        host.add(**given)


def test_a_repeated_name_or_a_wrong_option_is_refused(host):
    claims = host.add()
    with pytest.raises(ValueError, match="its own name or stage"):
        host.add(id="Again")
    with pytest.raises(ValueError, match=r"consumer 'read'.*did you mean 'memory_mb'"):
        claims.add_consumer("read", code=CODE, memory=1024)
    with pytest.raises(ValueError, match="log_exception_text is 'no'"):
        claims.add_consumer("read", code=CODE, log_exception_text="no")
    with pytest.raises(ValueError, match="left to the stack"):
        claims.add_consumer("read", code=CODE, environment={HANDLER_VARIABLE: "a.b"})


def test_a_function_starts_in_the_library_and_is_told_its_handler_and_options(host):
    claims = host.add(dlq_retention_days=9)
    assert not claims.add_consumer("quiet", code=CODE).config.log_exception_text
    claims.add_consumer("read", code=CODE, log_exception_text=True)
    (template,) = host.synth()
    function = template["ClaimsReadFunction"]
    variables = function["Environment"]["Variables"]
    assert function["Handler"] == "claimcheck.runtime.start.handler"
    assert variables[HANDLER_VARIABLE] == "functions.archive.handler.handler"
    _, parts = variables[CONFIG_VARIABLE]["Fn::Join"]
    config = json.loads("".join(part for part in parts if isinstance(part, str)))
    assert (config["log_exception_text"], config["dlq_retention_days"]) == (True, 9)
    own = [id for id in template.resources if id.startswith("ClaimsRead")]
    assert len(own) == 18  # and two more with an output: "about 19" in the docs


@pytest.mark.parametrize(
    ("region", "partition", "console"),
    [
        ("eu-west-1", "aws", "console.aws.amazon.com"),
        ("us-gov-west-1", "aws-us-gov", "console.amazonaws-us-gov.com"),
        ("cn-northwest-1", "aws-cn", "console.amazonaws.cn"),
    ],
)
def test_every_link_leads_to_the_partitions_own_console(host, region, partition, console):
    placed = host.cdk.Stack(host.app, "Placed", env=host.cdk.Environment(region=region))
    for stack in (host.stack, placed):
        host.add(stack).add_consumer("read", code=CODE)
    known = {"AWS::Region": region, "AWS::Partition": partition}

    def resolved(value, conditions):
        match value:
            case {"Fn::Join": [separator, parts]}:
                return separator.join(resolved(part, conditions) for part in parts)
            case {"Fn::If": [name, then, otherwise]}:
                left, right = (resolved(x, conditions) for x in conditions[name]["Fn::Equals"])
                return resolved(then if left == right else otherwise, conditions)
            case dict():
                return known.get(value.get("Ref"), "x")
        return value

    urls = [
        resolved(output["Value"], template.json.get("Conditions"))
        for template in host.synth(host.stack, placed)
        for name, output in template.json["Outputs"].items()
        if "Url" in name
    ]
    urls += [
        letters.bucket_link(region, "b"),
        letters.object_link(region, "b", "k", "v"),
        letters.queue_link(region, "q"),
    ]
    assert [url.split("/")[2] for url in urls] == [f"{region}.{console}"] * 7


def test_only_a_consumer_that_is_listened_to_may_announce(host):
    claims = host.add(types=["invoice", "letter"])
    first = claims.add_consumer("first", code=CODE, types=["invoice"], prefix="in/", output=True)
    more = host.cdk.Stack(host.app, "More")
    last = claims.add_consumer("last", code=CODE, after=["first"], scope=more)
    claims.add_consumer("loud", code=CODE, announce=True)
    claims.add_consumer("watched", code=CODE).on_done("Done")
    assert (last.options.types, last.config.prefix) == (["invoice"], "in/")
    assert [x.config.announce for x in claims.consumers.values()] == [True, False, True, True]
    home, other = host.synth(host.stack, more)
    assert "PutEvents" not in json.dumps(other.json)
    assert "PutEvents" in json.dumps(home["ClaimsFirstAnnouncing"])
    for part in ("ClaimsFirstFunction", "ClaimsFirstParameter"):
        assert r"\"announce\":true" in json.dumps(home[part])
    assert other["claimcheckdevLastRule"]["EventPattern"]["detail"]["consumer"] == [
        first.options.name
    ]
    with pytest.raises(ValueError, match="give it that scope too"):
        claims.add_consumer("back", code=CODE, after=["last"])


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"after": ["frist"]}, "unknown consumer 'frist'.*did you mean 'first'"),
        ({"after": ["next"]}, "cycle"),
        ({"after": "first"}, "a list"),
        ({"after": ["first"], "types": ["invoice"]}, "inherits"),
        ({"after": ["first"], "prefix": "a/"}, "inherits"),
        ({"after": ["first", "other"]}, "never run"),
    ],
)
def test_a_chain_that_cannot_work_is_refused(host, options, says):
    claims = host.add()
    claims.add_consumer("first", code=CODE, prefix="a/")
    claims.add_consumer("other", code=CODE, prefix="b/")
    with pytest.raises(ValueError, match=says):
        claims.add_consumer("next", code=CODE, **options)


def test_the_manuals_chain_synthesizes(host, tmp_path, monkeypatch):
    write(app := tmp_path / "app", {"cdk.json": "{}", "functions/extract/handler.py": HANDLER})
    write_block("docs/recipes/chain-consumers.md", "functions/total/handler.py", app)
    monkeypatch.chdir(app)
    exec(
        block("docs/recipes/chain-consumers.md", "In your stack, for a chain"),
        {"claims": host.add()},
    )
    (template,) = host.synth()
    pattern = template["ClaimsTotalRule"]["EventPattern"]
    assert (pattern["detail-type"], pattern["detail"]["consumer"]) == (["Claim Done"], ["extract"])
    assert template.id("ClaimsExtractOutput") in json.dumps(template["ClaimsTotalFunctionRole"])


def test_the_manuals_cdk_json_gives_two_stages(host):
    from stacks.settings import Settings

    context = json.loads(block("functions/README.md", '{\n  "context"'))["context"]
    dev, prod = (Settings.of(host.cdk.App(context=context | x)) for x in ({}, {"stage": "prod"}))
    assert (dev.ephemeral, dev.kms, dev.alarm_email) == (True, False, None)
    assert (prod.ephemeral, prod.kms, prod.alarm_email) == (False, True, "oncall@example.com")


def test_the_manuals_fargate_service_synthesizes(host):
    cdk = host.cdk
    stack = cdk.Stack(host.app, "Theirs")
    names = {"self": stack, "claims": host.add(stack, name="billing", kms=True)}
    names |= {
        "vpc": cdk.aws_ec2.Vpc(stack, "Vpc"),
        "image": cdk.aws_ecs.ContainerImage.from_registry("ours"),
    }
    exec(block("docs/recipes/run-a-long-job.md", "In your stack"), names)
    names["render"].on_done("Done")  # after the grant, which must follow
    for finding in ("VPC7", "ECS2", "ECS4"):  # the host's own choices
        cdk.Validations.of(stack).acknowledge(
            cdk.Acknowledgment(id=f"AwsSolutions-{finding}", reason="Theirs")
        )
    (template,) = host.synth(stack)
    assert [id[:-8] for id in template.of_type("Lambda::Function") if "Render" in id] == []
    (scaling,) = template.of_type("ApplicationAutoScaling::ScalableTarget").values()
    assert scaling["Properties"]["MinCapacity"] == scaling["Properties"]["MaxCapacity"]
    granted = json.dumps(template["RenderQueueProcessingTaskDefTaskRoleDefaultPolicy"])
    assert all(
        x in granted for x in ("dynamodb:UpdateItem", "ssm:GetParameter", "events:PutEvents")
    )
    shipping = json.dumps(template["RenderQueueProcessingTaskDefExecutionRoleDefaultPolicy"])
    assert all(x in shipping for x in ("kms:GenerateDataKey", "kms:DescribeKey", "kms:ViaService"))
    queue = template["ClaimsRenderQueue"]
    assert queue["VisibilityTimeout"] == 60
    assert queue["RedrivePolicy"]["maxReceiveCount"] == 100 + 3 * 4 * 4  # a look every 15 minutes


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"worker": True, "timeout_seconds": 11 * 3600 + 1}, "timeout_seconds is"),
        ({"worker": True, "timeout_seconds": 11 * 3600}, "lower max_attempts"),
        ({"code": CODE, "timeout_seconds": 901}, "worker=True allows longer"),
        ({"code": CODE, "lease_seconds": 30}, "for a worker"),
        ({}, "unless worker=True"),
    ],
)
def test_limits_that_a_worker_or_a_function_cannot_keep_are_refused(host, options, says):
    with pytest.raises(ValueError, match=says):
        host.add().add_consumer("render", **options)
