"""The variables that point an AWS client at the emulator, or nowhere, and never at an account."""

import os
from collections.abc import Mapping
from pathlib import Path

REGION = "us-east-1"
ACCOUNT = "000000000000"
CDK_CLI_VERSION = "2.1149.0"  # for an app whose package.json pins none
# The emulator runs functions on this machine's Python.
BUNDLE_FOR_EMULATOR = {"CLAIMCHECK_BUNDLE_FOR": "this-machine"}
REGION_FILE = "region"  # in the emulator's folder: where the last deploy went
NOWHERE = "https://127.0.0.1:1"  # a port that no program is given unasked


def is_aws_setting(name: str) -> bool:
    return name.startswith(("AWS_", "CDK_DEFAULT_")) or name == "BOTO_CONFIG"


def without_aws(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment with dummy AWS settings, for pip, npm and synthesis.

    Those need the user's proxy and certificates, but no account.
    """
    kept = {name: value for name, value in environment.items() if not is_aws_setting(name)}
    return kept | {
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "CDK_DISABLE_CLI_TELEMETRY": "true",
        "CDK_DISABLE_VERSION_CHECK": "true",
    }


def pointing_at(endpoint: str) -> dict[str, str]:
    """Returns variables for an endpoint, with dummy credentials. The caller removes all others."""
    unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    no_proxy = ",".join(dict.fromkeys(filter(None, [*(unproxied or "").split(","), "127.0.0.1"])))
    return without_aws({}) | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "NO_PROXY": no_proxy,
        "no_proxy": no_proxy,
    }


def cut_off(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment with no credentials, so that a call fails before it is sent.

    The region is kept.
    """
    closed = without_aws(environment) | pointing_at(NOWHERE) | {"AWS_MAX_ATTEMPTS": "1"}
    del closed["AWS_ACCESS_KEY_ID"], closed["AWS_SECRET_ACCESS_KEY"]
    region = environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION") or REGION
    return closed | {"AWS_REGION": region, "AWS_DEFAULT_REGION": region}


def client_variables(folder: Path, port: int) -> dict[str, str]:
    recorded = folder / REGION_FILE
    region = recorded.read_text() if recorded.exists() else REGION
    return pointing_at(f"https://127.0.0.1:{port}") | {
        "AWS_REGION": region,
        "AWS_DEFAULT_REGION": region,
        # The emulator's authority alone: a client that strayed to AWS would refuse to talk.
        "AWS_CA_BUNDLE": str(folder / "ca.pem"),
        # These add it to the usual ones, so that pip and npm still work in the same shell.
        "CURL_CA_BUNDLE": str(folder / "trusted.pem"),
        "NODE_EXTRA_CA_CERTS": str(folder / "trusted.pem"),
        "SSL_CERT_FILE": str(folder / "trusted.pem"),
        "CDK_HOME": str(folder / "cdk-home"),  # the CLI caches accounts by access key
    }


def client_environment(folder: Path, port: int) -> dict[str, str]:
    inherited = {
        k: v for k, v in without_aws(os.environ).items() if not k.lower().endswith("_proxy")
    }
    return inherited | client_variables(folder, port)


def server_environment(folder: Path, port: int) -> dict[str, str]:
    # Starts from almost nothing: ministack has hundreds of settings, and functions inherit these.
    needed = ("PATH", "HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYTHONPATH")
    return (
        {name: os.environ[name] for name in needed if name in os.environ}
        | client_variables(folder, port)
        | {
            "BIND_HOST": "127.0.0.1",
            "MINISTACK_HOST": "127.0.0.1",
            "GATEWAY_PORT": str(port),
            "LAMBDA_EXECUTOR": "local",
            "SFTP_ENABLED": "0",
            "IOT_MTLS_ENABLED": "0",
            "DOCKER_HOST": f"unix://{folder}/no-docker.sock",
            "AUTH": "true",
            "USE_SSL": "1",
            "MINISTACK_SSL_CERT": str(folder / "server.pem"),
            "MINISTACK_SSL_KEY": str(folder / "server.key"),
            "LOG_LEVEL": "WARNING",
            "TMPDIR": str(folder / "tmp"),
        }
    )
