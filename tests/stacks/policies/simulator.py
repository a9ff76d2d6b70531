"""Asks the IAM simulator, which runs in one Node process, whether a call is allowed."""

import json
from dataclasses import dataclass, field

from tests.stacks.policies.account import ACCOUNT


@dataclass(frozen=True)
class Call:
    """`resource` and the context's values may hold an account's `names`, in braces."""

    action: str
    resource: str
    context: dict = field(default_factory=dict)

    def __repr__(self):
        return f"{self.action} on {self.resource} {self.context or ''}".strip()


def calls(actions, resources, context=None):
    """Each action on each resource. The first action names the service for all."""
    service, _, names = actions.partition(":")
    return [
        Call(f"{service}:{name}", resource, context or {})
        for name in names.split()
        for resource in resources.split()
    ]


class Simulator:
    def __init__(self, process):
        self._process = process

    def allows(self, account, who, call, *, inside=True):
        """`who` is a role's name or a service. `inside` calls through the service's endpoint.

        A role of another account needs both its own policies and the resource's to allow it.
        """
        is_service = who.endswith(".amazonaws.com")
        principal = who if is_service else account.names[who]
        resource = call.resource.format_map(account.names)
        context = {"aws:SecureTransport": "true", "aws:ViaAWSService": "false"}
        context |= {"aws:PrincipalIsAWSService": json.dumps(is_service)}
        context |= {"aws:ResourceAccount": ACCOUNT}
        if is_service:
            context |= {"aws:PrincipalServiceName": who}
        else:
            own_account = principal.split(":")[4]
            context |= {"aws:PrincipalArn": principal, "aws:PrincipalAccount": own_account}
        if inside and not is_service:
            context |= account.endpoints.get(call.action.partition(":")[0], {})
        for key, value in call.context.items():
            context[key] = value.format_map(account.names) if isinstance(value, str) else value
        question = {
            "request": {
                "principal": principal,
                "action": call.action,
                "resource": {"resource": resource, "accountId": ACCOUNT},
                "contextVariables": context,
            },
            "identity": [] if is_service else account.identity_policies[principal],
            "resource": account.resource_policies.get(account.owner_of(resource)),
        }
        print(json.dumps(question), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        # A misspelt action, or a context key that was dropped, must not pass for a denial.
        assert not answer.get("errors"), (call, answer)
        assert not answer.get("ignored"), (call, answer)
        return answer["verdict"] == "Allowed"
