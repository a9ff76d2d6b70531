"""A queue for senders that exist today. Each message on it becomes an ordinary claim."""

from collections.abc import Sequence
from dataclasses import replace

from aws_cdk import aws_s3 as s3
from constructs import Construct

from claimcheck.cdk.bundling import library_bundle
from claimcheck.cdk.options import ConsumerOptions
from claimcheck.cdk.permissions import WRITE_OBJECTS, allow, use_key
from claimcheck.cdk.pipeline import Pipeline
from claimcheck.cdk.resources import StageResources
from claimcheck.cdk.validation import one_of, require
from claimcheck.core.ids import intake_prefix

_READ = "s3:GetObject s3:GetObjectVersion s3:GetObjectAttributes s3:GetObjectVersionAttributes"


class Intake(Pipeline):
    """Made by `ClaimCheck.add_intake`. Point the senders at its `queue`."""

    def __init__(
        self,
        scope: Construct,
        *,
        stage: StageResources,
        options: ConsumerOptions,
        buckets: Sequence[s3.IBucket | str],
        type: str,
    ) -> None:
        types = stage.settings.types
        require(type in types, "type", type, one_of(type, types))
        require(isinstance(buckets, list | tuple), "buckets", buckets, "a list of buckets")
        super().__init__(scope, stage=stage, options=options)
        sources = [
            s3.Bucket.from_bucket_name(self, f"Source{n}", each) if isinstance(each, str) else each
            for n, each in enumerate(buckets)
        ]
        names = [each.bucket_name for each in sources]
        self.config = replace(self.config, intake={"buckets": names, "type": type})
        self._allow_objects(WRITE_OBJECTS, stage.bucket, intake_prefix(options.name))
        for each in sources:
            self._allow_objects(_READ, each)
            # Or a missing payload would answer 403, and be retried instead of reported.
            self._statements.append(allow("s3:ListBucket s3:ListBucketVersions", each.bucket_arn))
        self._statements += use_key(*(each.encryption_key for each in sources))
        self._add_function(library_bundle("claimcheck.ops.intake", local=stage.settings.local))
