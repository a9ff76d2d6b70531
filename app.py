"""upload -> bucket -> EventBridge -> for each consumer: rule, queue, DLQ, function, ledger."""

import sys

from aws_cdk import App, Stack, Validations
from cdk_nag import AwsSolutionsChecks

from claimcheck.cdk import ClaimCheck, SettingsError
from stacks import Settings, StorageStack
from stacks.bedrock import model_findings, model_grants


def build(app: App) -> ClaimCheck:
    settings = Settings.of(app)
    payloads = StorageStack(app, settings=settings)
    stack = Stack(app, f"{settings.name}-{settings.stage}-consumers")
    # The id "Default" stays out of logical ids.
    claims = ClaimCheck(stack, "Default", storage=payloads.storage)
    claims.add_consumer(
        "damage-assessment",
        code="functions/damage_assessment",
        types=["auto"],
        output=True,
        memory_mb=2048,
        timeout_seconds=300,
        environment={"MODEL_ID": settings.model_id or ""},
        grants=model_grants(settings.model_id),
        acknowledge=model_findings(settings.model_id),
    )
    claims.add_consumer(
        "archive",
        code="functions/archive",
        versions="unordered",  # each version is copied to a key of its own
        output=True,
        output_cold_after_days=30,
        timeout_seconds=600,
        max_payload_bytes=10 * 2**30,
    )
    claims.add_consumer(
        "report",
        code="functions/report",
        shared=["functions/damage_assessment"],
        after=["damage-assessment"],
        output=True,
        memory_mb=2048,
        timeout_seconds=300,
    )
    Validations.of(app).add_plugins(AwsSolutionsChecks(app))
    return claims


if __name__ == "__main__":
    app = App()
    try:
        build(app)
    except SettingsError as error:
        sys.exit(f"Error: {error}")
    app.synth()
