"""The claim-check pattern on AWS: S3's event is the check, and each consumer redeems it."""

from claimcheck.model.errors import ClaimCheckError, Later, Reject, Skip
from claimcheck.model.labels import Message
from claimcheck.runtime.claim import Claim, Member
from claimcheck.runtime.entry import consumer

__all__ = ["Claim", "ClaimCheckError", "Later", "Member", "Message", "Reject", "Skip", "consumer"]
