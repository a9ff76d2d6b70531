"""What explains a dead letter to someone reading it in the console: its attributes and links."""

from urllib.parse import quote, urlencode

from claimcheck.model.checks import CURRENT, Check
from claimcheck.model.config import ConsumerConfig, command
from claimcheck.model.states import Reason
from claimcheck.model.text import plain, shell_word

USUAL_CONSOLE = "console.aws.amazon.com"
# Other partitions' consoles, by how a region's name starts. "us-gov" is the partition aws-us-gov.
OTHER_CONSOLES = {"us-gov": "console.amazonaws-us-gov.com", "cn": "console.amazonaws.cn"}


def console_host(region: str) -> str:
    hosts = (host for start, host in OTHER_CONSOLES.items() if region.startswith(f"{start}-"))
    return f"{region}.{next(hosts, USUAL_CONSOLE)}"


def _console(region: str, path: str) -> str:
    return f"https://{console_host(region)}/{path}"


def bucket_link(region: str, bucket: str) -> str:
    return _console(region, f"s3/buckets/{bucket}?region={region}")


def object_link(region: str, bucket: str, key: str, version_id: str) -> str:
    version = {} if version_id == CURRENT else {"versionId": version_id}
    query = urlencode({"region": region, "prefix": key} | version, quote_via=quote)
    return _console(region, f"s3/object/{bucket}?{query}")


def queue_link(region: str, queue_url: str) -> str:
    return _console(region, f"sqs/v3/home?region={region}#/queues/{quote(queue_url, safe='')}")


MAX_DETAIL_CHARS = 1000

# A command has a line to itself, so that it can be copied and pasted.
_REMEDIES: dict[str, str] = {
    Reason.MALFORMED_CHECK: "It names no payload. Find what sent it, then:\n{discard}",
    Reason.PAYLOAD_MISSING: "Ask the producer to upload it again, then:\n{discard}",
    Reason.PAYLOAD_UNREADABLE: "If it is archived, restore that version, then:\n{redrive}\n"
    "Otherwise have it uploaded again, then:\n{discard}",
    Reason.BUCKET_NOT_ALLOWED: "Add that bucket to the intake's buckets, deploy, then:\n{redrive}\n"
    "If its sender should not name it:\n{discard}",
    Reason.TOO_LARGE: "Raise this consumer's max_payload_bytes, deploy, then:\n{redrive}",
    Reason.UNKNOWN_TYPE: "Set the right type (or add it to `types` and redrive):\n{tag}",
    Reason.UNTAGGED: "Give it a type:\n{tag}",
    Reason.CHECKSUM_MISMATCH: "Ask the producer to upload it again, then:\n{discard}",
    Reason.REJECTED: "If the payload is at fault, have it uploaded again, then:\n{discard}\n"
    "If the handler is, fix it, deploy, then:\n{redrive}",
    Reason.RETRIES_EXHAUSTED: "Fix the error in the detail, then:\n{redrive}",
    Reason.CRASHED: "Look in its log for a time-out or lack of memory, raise "
    "timeout_seconds or memory_mb, deploy, then:\n{redrive}",
    Reason.WAIT_EXPIRED: "Find out why its wait did not end, or raise max_wait_days, then:\n"
    "{redrive}",
    Reason.INCOMPLETE: "It runs by itself once what is missing has come. If it lacks only a new "
    "marker, run it as it is:\n{replay}\nTo give it up:\n{discard}",
    Reason.PARTS_FAILED: "See which parts died, and why:\n{status}\nFix that. This then runs only "
    "those parts:\n{redrive}",
    Reason.OBSOLETE: "To run it all the same:\n{redrive} --obsolete\nTo give it up:\n{discard}",
    Reason.UNREADABLE_ROW: "Something else has written to its row in the ledger. Mend that item, "
    "or replace it by running the claim again:\n{replay}\nTo give it up:\n{discard}",
    Reason.UNDELIVERABLE: "Repair the queue's policy or its key, then:\n{redrive}",
    Reason.RECEIVES_EXHAUSTED: "See that it starts and reaches its ledger, then:\n{redrive}",
}
# A new upload revives a mirror's row, so there is nothing left to discard after it.
_REMEDIES_IN_A_MIRROR: dict[str, str] = {
    Reason.PAYLOAD_UNREADABLE: "Have it uploaded again. Or, if it is archived, restore it, then:\n"
    "{redrive}",
    Reason.CHECKSUM_MISMATCH: "Have it uploaded again, and it runs by itself. To give it up:\n"
    "{discard}",
    Reason.REJECTED: "It runs again by itself when its key changes. If the handler is at fault, "
    "fix it, deploy, then:\n{redrive}",
}
REASONS = tuple(_REMEDIES)


def naming(check: Check) -> str:
    """The words by which a command names that row."""
    version = "" if check.version_id == CURRENT else f" --version-id={shell_word(check.version_id)}"
    return shell_word(check.uri) + version


def remedy(
    config: ConsumerConfig, check: Check | None, reason: str, *, has_letter: bool = True
) -> str:
    def run(words: str) -> str:
        return command(words, config.app, config.stage)

    target = naming(check) if check else f"--reason {reason}"
    steps = _REMEDIES.get(reason, "{redrive}")
    if config.follows_content:
        steps = _REMEDIES_IN_A_MIRROR.get(reason, steps)
    if config.folder and reason == Reason.TOO_LARGE:
        steps = (
            "Do what the detail says, or raise max_payload_bytes for a large file, then:\n{redrive}"
        )
    if config.intake and reason == Reason.UNKNOWN_TYPE:  # there is no object to tag
        steps = "Add that type to `types`, deploy, then:\n{redrive}"
    if config.intake and reason == Reason.TOO_LARGE:
        steps += "\nIf its attributes and fields are too large, have fewer sent, then:\n{discard}"
    if config.intake and not has_letter:
        steps = "Only its letter held the message, so have it sent again."
    return steps.format(
        redrive=run(
            f"{'dlq redrive' if has_letter else 'replay'} {target} --consumer {config.name}"
        ),
        status=run(f"status {shell_word(check.uri) if check else 'CLAIM'}"),
        replay=run(f"replay {target} --consumer {config.name}"),
        discard=run(f"dlq discard {target} --consumer {config.name}"),
        tag=run(f"tag {target if check else 'CLAIM'} --type TYPE"),
    )


def warning_if_obsolete(why: str | None) -> str:
    """Returns a warning to put before a remedy, whose command would run an obsolete version."""
    return f"It is obsolete, since {why}. Discard it, unless you mean it to run.\n" if why else ""


def letter_attributes(
    config: ConsumerConfig, check: Check | None, reason: str, detail: str, queue_arn: str
) -> dict[str, dict[str, str]]:
    region = queue_arn.split(":")[3]
    values = {
        "reason": reason,
        "detail": detail,
        # "Redrive to source queue" fails for a message that was sent straight to a DLQ.
        "remedy": f"{remedy(config, check, reason)}\nTo redrive in the console, choose the "
        f"custom destination {queue_arn}",
        "consumer": config.name,
        "object": f"{check.uri} (version {check.version_id})" if check else "unknown",
        "console_url": object_link(region, check.bucket, check.key, check.version_id)
        if check and not config.intake
        else queue_link(region, config.queue_url),
    }
    return {
        # The remedy's lines are ours, and it quotes the key for a shell, which leaves it printable.
        name: {"DataType": "String", "StringValue": value if name == "remedy" else plain(value)}
        for name, value in values.items()
    }
