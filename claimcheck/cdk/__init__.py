"""The constructs. This is the only folder that imports aws_cdk."""

from claimcheck.cdk.claim_check import ClaimCheck
from claimcheck.cdk.consumer import Consumer, Intake
from claimcheck.cdk.settings import ConsumerOptions, StageSettings
from claimcheck.cdk.storage import Storage
from claimcheck.model.errors import SettingsError

__all__ = [
    "ClaimCheck",
    "Consumer",
    "ConsumerOptions",
    "Intake",
    "SettingsError",
    "StageSettings",
    "Storage",
]
