"""The buckets that a stage makes, their key, and the policy for those who upload."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import cast

from aws_cdk import Aws, CfnOutput, CfnResource, CfnRule, Duration, Fn, Stack, Token
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_s3 as s3
from constructs import Construct

from claimcheck.cdk.network import Network
from claimcheck.cdk.parameters import describe, reserve_path
from claimcheck.cdk.permissions import (
    ANY_KEY,
    acknowledge,
    acknowledge_wildcards,
    allow,
    deny,
    emptier,
    keep_with_data,
)
from claimcheck.cdk.settings import StageSettings
from claimcheck.cdk.uploaders import UploadGrant
from claimcheck.cdk.validation import require
from claimcheck.model.names import CLAIMS_PREFIX


def log_by_bucket_policy(scope: Construct) -> None:
    """Makes CDK grant log delivery by bucket policy, not by ACL. Call before adding children."""
    scope.node.set_context("@aws-cdk/aws-s3:serverAccessLogsUseBucketPolicy", True)


def access_log_bucket(scope: Construct, settings: StageSettings) -> s3.Bucket | None:
    if not settings.access_logs:
        return None
    expiry = s3.LifecycleRule(expiration=Duration.days(settings.log_retention_days))
    # S3 delivers access logs only under its own encryption.
    return private_bucket(scope, "AccessLogs", settings, versioned=False, rules=[expiry])


def private_bucket(
    scope: Construct,
    id: str,
    settings: StageSettings,
    *,
    key: kms.IKey | None = None,
    logs: s3.IBucket | None = None,
    versioned: bool = True,
    rules: Sequence[s3.LifecycleRule] = (),
) -> s3.Bucket:
    stale_uploads = s3.LifecycleRule(abort_incomplete_multipart_upload_after=Duration.days(3))
    owner = scope.node.path.removesuffix("/Default").rpartition("/")[2]
    bucket = s3.Bucket(
        scope,
        id,
        versioned=versioned,
        block_public_access=s3.BlockPublicAccess.BLOCK_ALL,
        object_ownership=s3.ObjectOwnership.BUCKET_OWNER_ENFORCED,
        enforce_ssl=True,
        encryption=s3.BucketEncryption.KMS if key else s3.BucketEncryption.S3_MANAGED,
        encryption_key=key,
        bucket_key_enabled=True if key else None,
        server_access_logs_bucket=logs,
        server_access_logs_prefix=f"{owner}/{id}/" if logs else None,
        lifecycle_rules=[*rules, stale_uploads],
        removal_policy=settings.removal_policy,
        auto_delete_objects=settings.ephemeral,
    )
    if key:
        _refuse_other_encryption(bucket, key)
    if settings.ephemeral:
        # CDK's bucket emptier depends on its role twice over, which cfn-lint objects to.
        handler = cast(CfnResource, emptier(scope).node.find_child("Handler"))
        handler.add_deletion_override("DependsOn")
    assert bucket.policy
    bucket.policy.apply_removal_policy(settings.removal_policy)  # a kept bucket stays TLS-only
    if not settings.access_logs:
        acknowledge(bucket, "AwsSolutions-S1", "This stage sets access_logs to false.")
    return bucket


def _refuse_other_encryption(bucket: s3.Bucket, key: kms.IKey) -> None:
    """Denies uploads that ask for any other encryption, which would override the default key.

    Each denial needs a header to be present, so a request with none, such as a part, passes.
    `IfExists` would not do that: in a denial, it matches a request that lacks the header.
    """
    kind = "s3:x-amz-server-side-encryption"
    key_id = f"{kind}-aws-kms-key-id"
    denials = {
        "OtherEncryption": {"Null": {kind: "false"}, "StringNotEquals": {kind: "aws:kms"}},
        "OtherKey": {"Null": {key_id: "false"}, "ArnNotEquals": {key_id: key.key_arn}},
        # With no key named, S3 takes the AWS-managed one, not the bucket's.
        "UnnamedKey": {"Null": {kind: "false", key_id: "true"}},
        "UploadersOwnKey": {"Null": {f"{kind}-customer-algorithm": "false"}},
    }
    for name, conditions in denials.items():
        denial = deny(name, "s3:PutObject", bucket.arn_for_objects("*"), conditions)
        bucket.add_to_resource_policy(denial)


class Storage(Construct):
    """A stage's bucket and key.

    `ClaimCheck` makes one itself. Make your own to keep the payloads in a separate stack.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        settings: StageSettings,
        *,
        bucket: s3.IBucket | None = None,
        key: kms.IKey | None = None,
        vpc: ec2.IVpc | None = None,
        vpc_subnets: ec2.SubnetSelection | None = None,
    ) -> None:
        super().__init__(scope, id)
        if bucket:
            settings.require_fit_for_existing_bucket()
        log_by_bucket_policy(self)
        reserve_path(self, settings)
        self.settings = settings
        self.existing_bucket = bucket is not None
        self.key = key or (self._new_key(settings) if settings.kms else None)
        if self.key:
            _let_services_use(self.key)
        self.bucket = bucket or self._new_bucket(settings, self.key)
        self.vpc, self.vpc_subnets = vpc, vpc_subnets
        self.network: Network | None = None
        if settings.private_network:
            self.network = Network(self, settings, vpc=vpc, subnets=vpc_subnets)
            self.vpc = self.network.vpc
            self.network.guard_bucket(self.bucket)

        self.producer_policy = iam.ManagedPolicy(
            self,
            "Producer",
            description=f"Upload claims to {settings.name} {settings.stage}",
            statements=UploadGrant(self, CLAIMS_PREFIX).statements(),
        )
        keep_with_data(self.producer_policy, settings)
        claims = self.bucket.arn_for_objects(f"{CLAIMS_PREFIX}*")
        acknowledge_wildcards(self.producer_policy, [claims], ANY_KEY)
        config = settings.storage_config(self.bucket.bucket_name, existing=bool(bucket))
        describe(self, settings, "storage", lambda: asdict(config))
        self._bucket_name = CfnOutput(self, "BucketName", value=self.bucket.bucket_name)
        CfnOutput(self, "ProducerPolicyArn", value=self.producer_policy.managed_policy_arn)

    def grant_upload(self, grantee: iam.IGrantable, prefix: str) -> iam.Grant:
        return UploadGrant(self, prefix).give(grantee)

    def grant_relay(self, grantee: iam.IGrantable, prefix: str) -> iam.Grant:
        return UploadGrant(self, prefix, relay=True).give(grantee)

    def export(self) -> tuple[str, str | None]:
        """Exports the bucket's name and the key's ARN, and returns them for another stack.

        CloudFormation then refuses to remove either while it is in use.
        """
        stack = Stack.of(self).stack_name
        self._bucket_name.export_name = f"{stack}:BucketName"
        if self.key and not self.node.try_find_child("KeyArn"):
            CfnOutput(self, "KeyArn", value=self.key.key_arn, export_name=f"{stack}:KeyArn")
        key_arn = Fn.import_value(f"{stack}:KeyArn") if self.key else None
        return Fn.import_value(f"{stack}:BucketName"), key_arn

    def _new_bucket(self, settings: StageSettings, key: kms.IKey | None) -> s3.IBucket:
        # The sweep deletes a finished version after noncurrent_days. This rule expires the versions
        # that the sweep keeps because they are unfinished.
        last_resort = settings.noncurrent_life_days + settings.unfinished_days
        days = settings.retention_days
        bucket = private_bucket(
            self,
            "Payloads",
            settings,
            key=key,
            logs=access_log_bucket(self, settings),
            rules=[
                *([s3.LifecycleRule(expiration=Duration.days(days))] if days else []),
                # S3 refuses the marker flag beside `expiration`, and CloudFormation wants
                # another action in its rule.
                s3.LifecycleRule(
                    noncurrent_version_expiration=Duration.days(last_resort),
                    expired_object_delete_marker=True,
                ),
            ],
        )
        if settings.upload_origins:
            bucket.add_cors_rule(
                allowed_origins=list(settings.upload_origins),
                allowed_methods=[s3.HttpMethods.POST],
                exposed_headers=["x-amz-version-id"],
            )
        # The bucket's own property: `event_bridge_enabled` would add a custom resource.
        cast(s3.CfnBucket, bucket.node.default_child).add_property_override(
            "NotificationConfiguration.EventBridgeConfiguration.EventBridgeEnabled", True
        )
        return bucket

    def _new_key(self, settings: StageSettings) -> kms.Key:
        return kms.Key(
            self,
            "Key",
            description=f"{settings.name} {settings.stage}: payloads, queues, ledgers and logs",
            enable_key_rotation=True,
            removal_policy=settings.removal_policy,
        )


class StageResources:
    """A `Storage` as the stack of `scope` sees it."""

    def __init__(
        self,
        scope: Construct,
        storage: Storage,
        vpc: ec2.IVpc | None,
        vpc_subnets: ec2.SubnetSelection | None,
    ) -> None:
        require_beside(scope, storage.bucket)
        self.settings = storage.settings
        self.bucket, self.key, self.network = storage.bucket, storage.key, storage.network
        self.keys = storage.key, storage.bucket.encryption_key  # an existing bucket has its own
        if Stack.of(scope) is not Stack.of(storage):
            # Imported, so that nothing here can edit the bucket's or the key's policy.
            Stack.of(scope).add_stack_dependency(Stack.of(storage))
            name, key_arn = storage.export()
            self.key = kms.Key.from_key_arn(scope, "SharedKey", key_arn) if key_arn else None
            theirs = storage.bucket.encryption_key if storage.existing_bucket else None
            self.keys = self.key, theirs
            key = theirs if storage.existing_bucket else self.key  # for `bucket.grant_read`
            self.bucket = s3.Bucket.from_bucket_attributes(
                scope, "SharedBucket", bucket_name=name, encryption_key=key
            )
        self.vpc = vpc or storage.vpc
        self.vpc_subnets = vpc_subnets if vpc else vpc_subnets or storage.vpc_subnets
        self.earlier = (scope, storage)  # in the stacks that every consumer's stack refers to
        self.existing_bucket = storage.existing_bucket


def _let_services_use(key: kms.IKey) -> None:
    """Lets EventBridge, CloudWatch and its logs use the key. An imported key's owner must do so."""
    # These services write to the queues and the topic in their own name. The grants name
    # no resource of a consumer, which would make the stacks a cycle.
    for service in ("events", "cloudwatch"):
        key.add_to_resource_policy(
            allow(
                "kms:Decrypt kms:GenerateDataKey*",
                "*",
                principals=[iam.ServicePrincipal(f"{service}.amazonaws.com")],
                conditions={"StringEqualsIfExists": {"aws:SourceAccount": Aws.ACCOUNT_ID}},
            )
        )
    log_groups = f"arn:{Aws.PARTITION}:logs:{Aws.REGION}:{Aws.ACCOUNT_ID}:log-group:*"
    key.add_to_resource_policy(
        allow(
            "kms:Encrypt kms:Decrypt kms:ReEncrypt* kms:GenerateDataKey* kms:DescribeKey",
            "*",
            principals=[iam.ServicePrincipal(f"logs.{Aws.REGION}.amazonaws.com")],
            conditions={"ArnLike": {"kms:EncryptionContext:aws:logs:arn": log_groups}},
        )
    )


def require_beside(scope: Construct, bucket: s3.IBucket) -> None:
    for part, deployed in (("region", Aws.REGION), ("account", Aws.ACCOUNT_ID)):
        theirs, ours = getattr(bucket.env, part), getattr(Stack.of(scope), part)
        if Token.is_unresolved(theirs):
            continue
        wanted = f"the stack's, since S3 sends events only within the bucket's {part}"
        if Token.is_unresolved(ours):  # only CloudFormation can tell
            CfnRule(scope, f"Bucket{part.title()}").add_assertion(
                Fn.condition_equals(deployed, theirs), f"The bucket's {part} must be {wanted}"
            )
        else:
            require(theirs == ours, f"the bucket's {part}", theirs, wanted)
