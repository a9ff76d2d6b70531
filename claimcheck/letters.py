"""The attributes that explain a dead letter to someone reading it in the SQS console."""

from claimcheck.checks import Check
from claimcheck.config import ConsumerConfig, command
from claimcheck.links import object_link, queue_link
from claimcheck.text import plain, shell_word

MAX_DETAIL_CHARS = 1000

_REMEDIES = {
    "malformed_check": "Find what sent this to the queue. It names no payload, so: {discard}",
    "payload_missing": "Ask the producer to upload it again, then: {discard}",
    "too_large": "Raise this consumer's max_payload_bytes, deploy, then: {redrive}",
    "unknown_type": "Set the right type (or add this one to the types setting and redrive): {tag}",
    "untagged": "Give it a type: {tag}",
    "checksum_mismatch": "Ask the producer to upload it again, then: {discard}",
    "rejected": "If the payload is at fault, have it uploaded again, then: {discard} "
    "| If the handler is, fix it, deploy, then: {redrive}",
    "retries_exhausted": "Fix the error in the detail, then: {redrive}",
    "crashed": "Look in the function's log for a time-out or lack of memory, raise "
    "timeout_seconds or memory_mb, deploy, then: {redrive}",
    "undeliverable": "Let the rule send to the queue again (its policy or key), then: {redrive}",
    "receives_exhausted": "See that the function starts and reaches its ledger, then: {redrive}",
}
REASONS = tuple(_REMEDIES)


def remedy(config: ConsumerConfig, check: Check | None, reason: str) -> str:
    def run(words: str) -> str:
        return command(words, config.app, config.stage)

    target = f"--reason {reason}"
    if check:
        target = f"{shell_word(check.uri)} --version-id={shell_word(check.version_id)}"
    return _REMEDIES.get(reason, "{redrive}").format(
        redrive=run(f"dlq redrive {target} --consumer {config.name}"),
        discard=run(f"dlq discard {target} --consumer {config.name}"),
        tag=run(f"tag {target if check else 'CLAIM'} --type TYPE"),
    )


def letter_attributes(
    config: ConsumerConfig, check: Check | None, reason: str, detail: str, queue_arn: str
) -> dict[str, dict[str, str]]:
    region = queue_arn.split(":")[3]
    values = {
        "reason": reason,
        "detail": detail,
        # "Redrive to source queue" fails for a message that was sent straight to a DLQ.
        "remedy": f"{remedy(config, check, reason)} | To redrive in the console, choose the "
        f"custom destination {queue_arn}",
        "consumer": config.name,
        "object": f"{check.uri} (version {check.version_id})" if check else "unknown",
        "console_url": object_link(region, check.bucket, check.key, check.version_id)
        if check
        else queue_link(region, config.queue_url),
    }
    return {name: {"DataType": "String", "StringValue": plain(v)} for name, v in values.items()}
