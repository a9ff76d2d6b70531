"""Someone else's CDK app, with no feature flags, that adds several stages. The test copies it, and
writes the manual's blocks beside it."""

from pathlib import Path

import aws_cdk as cdk
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_s3 as s3
from cdk_nag import AwsSolutionsChecks

from claimcheck.cdk import ClaimCheck, StageSettings, Storage

ENV = cdk.Environment(account="000000000000", region="us-east-1")
API = """
import boto3
def handler(request, context):
    return boto3.client("s3").put_object(**request)["VersionId"]
"""


def its_own(construct, *findings):
    for finding in findings:
        said = cdk.Acknowledgment(id=f"AwsSolutions-{finding}", reason="The host's own choice.")
        cdk.Validations.of(construct).acknowledge(said)
    return construct


class Host(cdk.Stack):
    availability_zones = property(lambda self: ["us-east-1a", "us-east-1b"])

    def __init__(self, scope):
        super().__init__(scope, "Host", env=ENV)
        isolated = ec2.SubnetConfiguration(name="app", subnet_type=ec2.SubnetType.PRIVATE_ISOLATED)
        vpc = its_own(ec2.Vpc(self, "Vpc", subnet_configuration=[isolated]), "VPC7")
        bucket = its_own(s3.Bucket(self, "Documents", versioned=True, enforce_ssl=True), "S1")
        bucket.node.default_child.add_property_override(
            "NotificationConfiguration.EventBridgeConfiguration.EventBridgeEnabled", True
        )
        key = dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING)
        table = its_own(dynamodb.Table(self, "Table", partition_key=key), "DDB3")
        role = iam.Role(self, "ApiRole", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"))
        api = lambda_.Function(
            self,
            "Api",
            function_name="api",
            role=role,
            runtime=lambda_.Runtime.PYTHON_3_14,
            handler="index.handler",
            timeout=cdk.Duration.seconds(60),
            code=lambda_.Code.from_inline(API),
        )
        api.node.default_child.add_deletion_override("DependsOn")

        claims = ClaimCheck(
            self, "Papers", name="papers", types=["invoice"], bucket=bucket, vpc=vpc
        )
        claims.grant_upload(api, prefix="claims/web/")
        exec(Path("secret.txt").read_text(), names := dict(locals()))
        its_own(names["secret"], "SMG4")
        exec(Path("readme.txt").read_text(), names)
        offloaded = s3.Bucket(self, "Offloaded", bucket_name="offloaded", enforce_ssl=True)
        exec(Path("intake.txt").read_text(), names | {"offloaded": its_own(offloaded, "S1")})
        names["claims"].grant_upload(relay := iam.User(self, "Relay", user_name="relay"))
        names["claims"].grant_relay(relay)
        names["claims"].grant_relay(iam.User(self, "OnlyRelay", user_name="only-relay"))


app = cdk.App()
Host(app)

chain = ClaimCheck(cdk.Stack(app, "Diamond"), "Claims", name="diamond", types=["invoice", "letter"])
shape = {"a": {"types": ["invoice"]}, "b": {}, "c": {"after": ["a", "b"]}, "d": {"after": ["c"]}}
for name, options in shape.items():
    chain.add_consumer(
        name, code="functions/step", output=True, environment={"STEP": name}, **options
    )
deaths = its_own(cdk.aws_sqs.Queue(chain, "Deaths", queue_name="deaths", enforce_ssl=True), "SQS3")
exec(Path("deaths.txt").read_text(), {"read": chain.consumers["a"], "deaths": deaths})

outside = ClaimCheck(chain.node.scope, "Outside", name="outside", types=["invoice"])
outside.add_consumer("local", code="functions/step", output=True, environment={"STEP": "local"})
outside.add_consumer(
    "long",
    worker=True,
    code="functions/step",
    after=["local"],
    output=True,
    environment={"STEP": "long"},
)
outside.grant_work(iam.User(outside, "Machine", user_name="machine"))

exec(
    Path("deleting.txt").read_text().replace("=24", "=0"),
    names := {"self": cdk.Stack(app, "Ending"), "ClaimCheck": ClaimCheck},
)
ending = names["claims"]
ending.add_consumer(
    "a", code="functions/step", output=True, timeout_seconds=15, environment={"STEP": "a"}
)
ending.grant_erase(iam.User(ending, "Eraser", user_name="eraser"))

quick = {"retry_base_seconds": 1, "retry_max_seconds": 1}
prices = ClaimCheck(cdk.Stack(app, "Prices"), "Claims", name="prices", **quick)
key = dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING)
table = its_own(dynamodb.Table(prices, "Table", table_name="prices", partition_key=key), "DDB3")
for name in ("function", "worker"):
    loading = ["dynamodb:GetItem", "dynamodb:UpdateItem"]
    prices.add_consumer(
        name,
        code="functions/prices",
        prefix="suppliers/",
        match="*/prices.csv",
        worker=name == "worker",
        environment={"TABLE": "prices", "LOADER": name},
        grants=[iam.PolicyStatement(actions=loading, resources=[table.table_arn])],
    )
prices.grant_work(iam.User(prices, "Loader", user_name="loader"))

web = StageSettings(name="web", types=["invoice"], upload_origins=[app.node.get_context("site")])
Storage(ending.node.scope, "Web", web)
cdk.Validations.of(app).add_plugins(AwsSolutionsChecks(app))
app.synth()
