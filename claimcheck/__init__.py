"""The claim-check pattern on AWS: S3's event is the check, and each consumer redeems it."""

from claimcheck.claim import Claim
from claimcheck.errors import ClaimCheckError, Reject
from claimcheck.runtime import consumer

__all__ = ["Claim", "ClaimCheckError", "Reject", "consumer"]
