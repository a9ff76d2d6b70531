"""The constructs. This is the only folder that imports aws_cdk."""

import importlib
from typing import TYPE_CHECKING

from claimcheck.cdk.options import ConsumerOptions
from claimcheck.cdk.settings import StageSettings
from claimcheck.model.errors import SettingsError

if TYPE_CHECKING:
    from claimcheck.cdk.claim_check import ClaimCheck
    from claimcheck.cdk.consumer import Consumer, Intake
    from claimcheck.cdk.storage import Storage
else:

    def __getattr__(name: str) -> type:
        """Imports a construct on first use.

        The stage in memory shares this package's settings, and must run without the CDK.
        """
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("claimcheck.cdk.claim_check"), name)


__all__ = [
    "ClaimCheck",
    "Consumer",
    "ConsumerOptions",
    "Intake",
    "SettingsError",
    "StageSettings",
    "Storage",
]
