"""A template as CloudFormation would deploy it: each resource's ARN, and the policies on it."""

import json

ACCOUNT, REGION = "123456789012", "us-east-1"
_HERE = f"{REGION}:{ACCOUNT}"
_ARNS = {
    "CloudWatch::Alarm": f"cloudwatch:{_HERE}:alarm:{{}}",
    "DynamoDB::Table": f"dynamodb:{_HERE}:table/{{}}",
    "Events::Rule": f"events:{_HERE}:rule/{{}}",
    "IAM::Role": f"iam::{ACCOUNT}:role/{{}}",
    "KMS::Key": f"kms:{_HERE}:key/{{}}",
    "Lambda::EventSourceMapping": f"lambda:{_HERE}:event-source-mapping:{{}}",
    "Lambda::Function": f"lambda:{_HERE}:function:{{}}",
    "Logs::LogGroup": f"logs:{_HERE}:log-group:{{}}:*",
    "S3::Bucket": "s3:::{}",
    "SNS::Topic": f"sns:{_HERE}:{{}}",
    "SQS::Queue": f"sqs:{_HERE}:{{}}",
    "StepFunctions::StateMachine": f"states:{_HERE}:stateMachine:{{}}",
}
_PSEUDO = {
    "AWS::AccountId": ACCOUNT,
    "AWS::Partition": "aws",
    "AWS::Region": REGION,
    "AWS::URLSuffix": "amazonaws.com",
}


class Account:
    """Each resource's name is its logical id. `names` are the ARNs that cases refer to.

    A role that the template only imports exists if `names` has it, and starts with no policy.
    """

    def __init__(self, template, names, settings):
        self._template, self.settings = template, settings
        self.names = self._resolve(names)
        self.identity_policies = {}  # by the role's ARN
        for id, role in self._all("IAM::Role"):
            own = [each["PolicyDocument"] for each in role.get("Policies", [])]
            for each in role.get("ManagedPolicyArns", []):
                own.append(template.resources[each["Ref"]]["Properties"]["PolicyDocument"])
            for _, each in [*self._all("IAM::Policy"), *self._all("IAM::ManagedPolicy")]:
                if {"Ref": id} in each.get("Roles", []):
                    own.append(each["PolicyDocument"])
            self.identity_policies[self._arn(id)] = self._resolve(own)
        self._attach_to_imported_roles()
        attached = [(id, each["KeyPolicy"]) for id, each in self._all("KMS::Key")]
        for _, each in self._all("S3::BucketPolicy"):
            attached.append((each["Bucket"]["Ref"], each["PolicyDocument"]))
        for _, each in self._all("SQS::QueuePolicy"):
            attached += [(queue["Ref"], each["PolicyDocument"]) for queue in each["Queues"]]
        self.resource_policies = {self._arn(id): self._resolve(each) for id, each in attached}
        self.endpoints = {}  # by service: what each adds to the context of a call
        for id, each in self._all("EC2::VPCEndpoint"):
            service = self._resolve(each["ServiceName"]).rpartition(".")[2]
            assert "PolicyDocument" not in each, "the simulator is given no endpoint's policy"
            vpc = self._resolve(each["VpcId"])
            self.endpoints[service] = {"aws:SourceVpce": id, "aws:SourceVpc": vpc}

    def _attach_to_imported_roles(self):
        for arn in self.names.values():
            if ":role/" in arn:
                self.identity_policies.setdefault(arn, [])
        for _, each in [*self._all("IAM::Policy"), *self._all("IAM::ManagedPolicy")]:
            for name in (x for x in each.get("Roles", []) if isinstance(x, str)):
                own = self.identity_policies.setdefault(f"arn:aws:iam::{ACCOUNT}:role/{name}", [])
                own.append(self._resolve(each["PolicyDocument"]))

    def policy_in(self, output):
        """The document that a stack's output holds, or whose ARN it holds."""
        match self._template.json["Outputs"][output]["Value"]:
            case {"Ref": id}:
                return self._resolve(self._template.resources[id]["Properties"]["PolicyDocument"])
            case text:
                return json.loads(self._resolve(text))

    def owner_of(self, resource):
        """The resource whose policy applies: for an object, its bucket."""
        return resource.partition("/")[0] if resource.startswith("arn:aws:s3:") else resource

    def _all(self, type):
        found = self._template.of_type(type).items()
        return [(id, each["Properties"]) for id, each in found if self._is_made(each)]

    def _is_made(self, resource):
        if "Condition" not in resource:
            return True
        condition = self._template.json["Conditions"][resource["Condition"]]
        left, right = self._resolve(condition["Fn::Equals"])
        return left == right

    def _kind(self, id):
        return self._template.resources[id]["Type"].removeprefix("AWS::")

    def _arn(self, id):
        return "arn:aws:" + _ARNS[self._kind(id)].format(id)

    def _resolve(self, value):
        match value:
            case {"Fn::Join": [separator, parts]}:
                return separator.join(self._resolve(parts))
            case {"Fn::GetAtt": [id, attribute]}:
                return self._arn(id) if attribute.endswith("Arn") else id
            case {"Ref": id} if id in _PSEUDO:
                return _PSEUDO[id]
            case {"Ref": id}:
                by_arn = self._kind(id) in ("SNS::Topic", "StepFunctions::StateMachine")
                return self._arn(id) if by_arn else id
            case dict():
                assert not any(key.startswith("Fn::") for key in value), value
                return {key: self._resolve(each) for key, each in value.items()}
            case list():
                return list(map(self._resolve, value))
        return value
