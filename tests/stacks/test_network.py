"""The setting `private_network`, in the worked case and in stacks that are not ours."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.stacks import test_construct
from tests.support.docs import block

pytestmark = pytest.mark.usefixtures("synth")  # keeps its tests off the emulator host's worker
CODE, host = test_construct.CODE, test_construct.host
OPERATORS = "arn:aws:iam::111122223333:role/ops-*"
MODEL = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
FULL = {"kms": True, "ephemeral": True, "model_id": MODEL, "outside_principals": [OPERATORS]}
# Lambda calls the first two itself, and S3, SQS and DynamoDB call the third.
CALLED_FOR_A_FUNCTION = {"logs", "ec2", "kms"}
ENDPOINT_OF = {"bedrock": "bedrock-runtime"}


@pytest.fixture
def private(synth):
    return synth(private_network=True, **FULL)


def listed(value):
    return value if isinstance(value, list) else [value]


def properties(templates, type):
    return [x["Properties"] for each in templates for x in each.of_type(type).values()]


def endpoints(*templates):
    """Each service's short name, and the kind of its endpoint."""
    found = properties(templates, "EC2::VPCEndpoint")
    return {x["ServiceName"]["Fn::Join"][1][-1][1:]: x["VpcEndpointType"] for x in found}


def services_called(template):
    """By the actions that any policy gives a role whose function is in the VPC."""
    functions = [x for x in properties([template], "Lambda::Function") if "VpcConfig" in x]
    roles = [each["Role"]["Fn::GetAtt"][0] for each in functions]
    policies = [x for id in roles for x in template.resources[id]["Properties"]["Policies"]]
    for kind in ("IAM::Policy", "IAM::ManagedPolicy"):
        for policy in properties([template], kind):
            if any({"Ref": id} in policy.get("Roles", []) for id in roles):
                policies.append(policy)
    statements = [x for each in policies for x in each["PolicyDocument"]["Statement"]]
    actions = {action for each in statements for action in listed(each["Action"])}
    # The sweep asks whether a consumer is paused, and does without the answer.
    prefixes = {action.split(":")[0] for action in actions - {"lambda:GetEventSourceMapping"}}
    return {ENDPOINT_OF.get(each, each) for each in prefixes - CALLED_FOR_A_FUNCTION}


def denials(policy):
    statements = policy["PolicyDocument"]["Statement"]
    named = [each for each in statements if each.get("Sid", "").endswith("FromOutside")]
    return {each["Sid"].removeprefix("Deny").removesuffix("FromOutside"): each for each in named}


def exempt(denial):
    return denial["Condition"].get("ArnNotLike", {}).get("aws:PrincipalArn", [])


def lint(*templates):
    command = [Path(sys.executable).with_name("cfn-lint"), *(each.path for each in templates)]
    linted = subprocess.run(command, capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout


def test_off_it_adds_nothing(synth):
    plain = [each.json for each in synth().templates]
    assert not any(word in json.dumps(plain) for word in ("AWS::EC2", "Vpc", "FromOutside"))
    unused = synth(outside_principals=[OPERATORS], extra_endpoints=["sts"])
    assert [each.json for each in unused.templates] == plain


def test_the_endpoints_are_exactly_the_services_that_the_functions_may_call(private):
    made = endpoints(*private.templates)
    assert set(made) == services_called(private.consumers)
    assert {name for name, kind in made.items() if kind == "Gateway"} == {"s3", "dynamodb"}
    assert {"events", "bedrock-runtime"} < set(made)
    for each in properties(private.templates, "EC2::VPCEndpoint"):
        assert each.get("PrivateDnsEnabled") or each["RouteTableIds"]


def test_a_stage_that_announces_nothing_pays_for_no_eventbridge_endpoint(host):
    claims = host.add(private_network=True, extra_endpoints=["ecr.api", "sqs"])
    claims.add_consumer("read", code=CODE)
    claims.add_intake("legacy", type="invoice", buckets=["theirs"])
    (template,) = host.synth()
    assert set(endpoints(template)) == services_called(template) | {"ecr.api"}
    assert "events" not in endpoints(template)
    assert all("VpcConfig" in each for each in properties([template], "Lambda::Function"))
    assert all(denials(each) for each in properties([template], "SQS::QueuePolicy"))
    assert set(template.of_type("EC2::VPCEndpoint")) < set(
        template.resources[template.id("ClaimsReadPoller")]["DependsOn"]
    )


def test_the_manuals_example_synthesizes(host):
    from claimcheck.cdk import ClaimCheck

    names = {"self": host.stack, "ClaimCheck": partial(ClaimCheck, local=True)}
    exec(block("docs/reference/construct.md", "In your stack"), names)
    assert set(endpoints(*host.synth())) == {"s3", "dynamodb", "sqs", "ssm", "secretsmanager"}


def test_the_functions_sit_in_two_zones_with_no_way_out(private):
    kinds = {x["Type"] for each in private.templates for x in each.resources.values()}
    assert not kinds & {f"AWS::EC2::{x}" for x in ("Route", "NatGateway", "InternetGateway")}
    zones = [each["AvailabilityZone"] for each in properties([private.storage], "EC2::Subnet")]
    assert [each["Fn::Select"][0] for each in zones] == [0, 1]
    ours = [x for x in properties([private.consumers], "Lambda::Function") if "Architectures" in x]
    assert [len(each["VpcConfig"]["SubnetIds"]) for each in ours] == [2] * 4
    (group,) = properties([private.storage], "EC2::SecurityGroup")
    (rule,) = group["SecurityGroupIngress"]
    assert (rule["CidrIp"], rule["FromPort"], rule["ToPort"]) == ("10.0.0.0/16", 443, 443)
    assert "ImportValue" not in json.dumps(private.storage.json)


def test_buckets_deny_only_calls_on_objects_and_let_their_emptier_in(private):
    guarded = []
    for template in private.templates:
        emptier = template.arn("CustomS3AutoDeleteObjectsCustomResourceProviderRole")
        for id, policy in template.of_type("S3::BucketPolicy").items():
            if "AccessLogs" not in id:
                guarded.append(denial := denials(policy["Properties"])["Objects"])
                assert denial["Resource"]["Fn::Join"][1][-1] == "/*"
                assert exempt(denial) == [OPERATORS, emptier]
    assert len(guarded) == 4


def test_only_a_functions_own_queue_lets_its_poller_in_and_only_to_receive(private):
    template = private.consumers
    for name in ("DamageAssessment", "Archive", "Report"):
        queue, dlq = (denials(template[f"{name}{each}Policy"]) for each in ("Queue", "Dlq"))
        assert exempt(queue["Receiving"]) == [OPERATORS, template.arn(f"{name}FunctionRole")]
        for denial in (queue["Sending"], dlq["Sending"], dlq["Receiving"]):
            assert exempt(denial) == [OPERATORS]
        denied = [action for each in queue.values() for action in each["Action"]]
        assert all(each.endswith(("Message", "Visibility", "PurgeQueue")) for each in denied)


@pytest.mark.parametrize("nested", [False, True])
def test_it_needs_no_lookup_and_no_reference_to_a_consumers_stack(host, nested):
    cdk = host.cdk
    env = cdk.Environment(account="111122223333", region="eu-west-1")
    home = cdk.Stack(host.app, "Home", env=env)
    more = cdk.NestedStack(home, "More") if nested else cdk.Stack(host.app, "More", env=env)
    operator = cdk.aws_iam.User(home, "OnCall")
    claims = host.add(home, private_network=True, outside_principals=[operator.user_arn])
    claims.add_consumer("read", code=CODE, output=True, announce=True, scope=more)
    claims.add_consumer("long", worker=True, scope=more)
    first, second = host.synth(home, more)
    assert "missing" not in json.loads((first.path.parent / "manifest.json").read_text())
    assert "ImportValue" not in json.dumps(first.json)
    assert "eu-west-1.events" in json.dumps(first.of_type("EC2::VPCEndpoint"))
    assert not second.of_type("EC2::VPCEndpoint")
    # A worker has no poller, and so no way in from outside.
    assert len(exempt(denials(second["claimcheckdevLongQueuePolicy"])["Receiving"])) == 1


@pytest.fixture
def vpc(host):
    made = host.cdk.aws_ec2.Vpc(host.stack, "Vpc")
    said = host.cdk.Acknowledgment(id="AwsSolutions-VPC7", reason="The host's own choice.")
    host.cdk.Validations.of(made).acknowledge(said)
    return made


@pytest.mark.slow
def test_two_stages_share_a_vpc_and_its_endpoints_and_all_passes_cfn_lint(host, vpc, private):
    host.add(private_network=True, vpc=vpc, existing_endpoints=["s3"])
    has = ["s3", "dynamodb", "sqs", "ssm"]
    host.add(id="Second", stage="two", private_network=True, vpc=vpc, existing_endpoints=has)
    (template,) = host.synth()
    assert len(template.of_type("EC2::VPC")) == 1
    assert len(template.of_type("EC2::VPCEndpoint")) == 3
    assert set(endpoints(template)) == {"dynamodb", "sqs", "ssm"}
    for stage in ("Claims", "Second"):
        denial = denials(template[f"{stage}StoragePayloadsPolicy"])["Objects"]
        inside = denial["Condition"]["StringNotEquals"]["aws:SourceVpc"]
        assert (inside, exempt(denial)) == ({"Ref": template.id("Vpc")}, [])
    lint(template, *private.templates)


@pytest.mark.parametrize(("has", "clash"), [([], "s3"), (["s3", "dynamodb"], "sqs")])
def test_a_second_endpoint_in_one_vpc_is_refused(host, vpc, has, clash):
    host.add(private_network=True, vpc=vpc)
    with pytest.raises(ValueError, match=f"add '{clash}' to this stage's existing_endpoints"):
        host.add(id="Second", stage="two", private_network=True, vpc=vpc, existing_endpoints=has)


def test_a_separate_storage_takes_the_vpc(host, vpc):
    from claimcheck.cdk import ClaimCheck, StageSettings, Storage

    settings = StageSettings(types=["invoice"], local=True, private_network=True)
    storage = Storage(host.stack, "Storage", settings, vpc=vpc)
    with pytest.raises(ValueError, match="give vpc and vpc_subnets to the Storage"):
        ClaimCheck(host.stack, "Wrong", storage=storage, vpc=vpc)
    assert ClaimCheck(host.stack, "Claims", storage=storage).vpc is vpc


def test_an_existing_bucket_is_refused(host):
    bucket = host.cdk.aws_s3.Bucket.from_bucket_name(host.stack, "Bucket", "theirs")
    with pytest.raises(ValueError, match=r"private_network .* existing bucket"):
        host.add(private_network=True, bucket=bucket)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("private_network", "true"),
        ("outside_principals", OPERATORS),
        ("outside_principals", ["*"]),
        ("outside_principals", ["111122223333"]),
        ("outside_principals", ["arn:aws:sts::111122223333:assumed-role/ops/sam"]),
        ("outside_principals", ["arn:aws:iam::111122223333:group/ops"]),
        ("extra_endpoints", "sts"),
        ("extra_endpoints", ["com.amazonaws.us-east-1.sts"]),
        ("existing_endpoints", ["s3"]),  # with no vpc
    ],
)
def test_a_wrong_value_is_refused_by_name(host, name, value):
    with pytest.raises(ValueError, match=f"{name} is"):
        host.add(**{"private_network": True, name: value})
