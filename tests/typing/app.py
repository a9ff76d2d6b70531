"""A user's app, which `make lint` type-checks. Nothing runs it."""

from pathlib import Path

from aws_cdk import App, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3 as s3

from claimcheck import Claim, Reject, Skip, consumer
from claimcheck.cdk import ClaimCheck
from claimcheck.producer import Producer

app = App()
stack = Stack(app, "Billing")

claims = ClaimCheck(stack, "Claims", name="billing", types=["invoice"], retention_days=60, kms=True)
read = claims.add_consumer(
    "read",
    code="functions/read",
    output=True,
    memory_mb=1024,
    environment={"CURRENCY": "EUR"},
    grants=[iam.PolicyStatement(actions=["ses:SendEmail"], resources=["*"])],
)
read.add_environment("REGION", stack.region)
claims.add_consumer("render", code=Path("functions/render"), after=["read"], worker=True)
claims.add_intake("legacy", type="invoice", buckets=[s3.Bucket(stack, "Old")], max_attempts=3)
claims.grant_upload(iam.User(stack, "Uploader"), prefix="claims/web/")
untyped = ClaimCheck(stack, "Prices", name="prices")
untyped.add_consumer("load", code="load", versions="latest", match="*.csv", since="2026-12-01")
app.synth()


@consumer
def handler(claim: Claim) -> dict[str, int]:
    if claim.size == 0:
        raise Reject("the file is empty")
    if claim.run > 1 and claim.uploaded_at.year < 2026:
        raise Skip("that year is closed")
    with claim.open() as file:
        return {"bytes": len(file.read())}


def send(invoice: bytes) -> str:
    return Producer(name="billing").upload(invoice, type="invoice", id="march.csv").key
