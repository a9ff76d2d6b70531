import os

from claimcheck.local.environment import without_aws


def isolate():
    """Call before any client exists: whatever the shell holds, nothing can reach an account."""
    isolated = without_aws(os.environ)
    os.environ.clear()
    os.environ.update(isolated, no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")
    os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:9"  # for a client that nothing has aimed
