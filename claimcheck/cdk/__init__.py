"""The constructs. This is the only folder that imports aws_cdk."""

from claimcheck.cdk.claim_check import ClaimCheck
from claimcheck.cdk.consumer import Consumer
from claimcheck.cdk.intake import Intake
from claimcheck.cdk.options import ConsumerOptions
from claimcheck.cdk.settings import StageSettings
from claimcheck.cdk.storage import Storage
from claimcheck.core.errors import SettingsError

__all__ = [
    "ClaimCheck",
    "Consumer",
    "ConsumerOptions",
    "Intake",
    "SettingsError",
    "StageSettings",
    "Storage",
]
