"""A private stage's VPC, its endpoints, and the statements that deny data calls from elsewhere.

No statement denies a call that manages a resource, so a wrong list can always be put right.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import cast

from aws_cdk import CustomResourceProviderBase, Fn
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from claimcheck.cdk.permissions import acknowledge, deny, emptier
from claimcheck.cdk.settings import StageSettings
from claimcheck.cdk.validation import require
from claimcheck.model.errors import SettingsError

# Not ListBucket: CloudFormation needs it to manage the bucket.
_OBJECTS = (
    "s3:GetObject* s3:PutObject* s3:DeleteObject* s3:RestoreObject "
    "s3:AbortMultipartUpload s3:ListMultipartUploadParts"
)
_SENDING = "sqs:SendMessage sqs:PurgeQueue"
_RECEIVING = "sqs:ReceiveMessage sqs:DeleteMessage sqs:ChangeMessageVisibility"
_AS_ITSELF, _FOR_A_CALLER = "aws:PrincipalIsAWSService", "aws:ViaAWSService"
_REDRIVE = {"aws:CalledViaLast": "sqs.amazonaws.com"}
_GATEWAYS = ("s3", "dynamodb")
_ALWAYS_CALLED = (*_GATEWAYS, "sqs", "ssm")
_CIDR = "10.0.0.0/16"
_SUBNET_CIDRS = ("10.0.0.0/20", "10.0.16.0/20")


class Network(Construct):
    """A private stage's VPC and endpoints.

    This sits beside the payload bucket, whose policy names the VPC, and refers to no consumer.
    """

    def __init__(
        self,
        scope: Construct,
        settings: StageSettings,
        *,
        vpc: ec2.IVpc | None,
        subnets: ec2.SubnetSelection | None,
    ) -> None:
        super().__init__(scope, "Network")
        existing = settings.existing_endpoints
        require(vpc or not existing, "existing_endpoints", existing, "left out, or given with vpc")
        require(vpc or not subnets, "vpc_subnets", subnets, "left out, or given with vpc")
        self.vpc = vpc or self._new_vpc()
        self.made_vpc = vpc is None
        self._settings = settings
        self._subnets = subnets or ec2.SubnetSelection()
        self.endpoints = Construct(self, "Endpoints")
        for service in (*_ALWAYS_CALLED, *settings.extra_endpoints):
            self.add_endpoint(service)

    def add_endpoint(self, service: str) -> None:
        """Adds an endpoint unless it exists.

        `service` ends its name, as `sqs` or `ecr.api` does.
        """
        if service in self._settings.existing_endpoints or self.endpoints.node.try_find_child(
            service
        ):
            return
        if service in _GATEWAYS:
            # AWS allows a service one gateway in each route table, and one interface in each VPC.
            for subnet in self.vpc.select_subnets(**self._subnets._values).subnets:
                _reserve(subnet, service)
            gateway = ec2.GatewayVpcEndpointAwsService(service)
            ec2.GatewayVpcEndpoint(
                self.endpoints, service, vpc=self.vpc, service=gateway, subnets=[self._subnets]
            )
        else:
            _reserve(self.vpc, service)
            ec2.InterfaceVpcEndpoint(
                self.endpoints,
                service,
                vpc=self.vpc,
                service=ec2.InterfaceVpcEndpointAwsService(service),
                subnets=self._subnets,
                security_groups=[self._https_from_vpc],
                private_dns_enabled=True,
                open=False,
            )

    def guard_bucket(self, bucket: s3.IBucket) -> None:
        exempt = []
        if self._settings.ephemeral:
            exempt.append(cast(CustomResourceProviderBase, emptier(bucket)).role_arn)
        outside = self._outside(exempt=exempt, services=[_AS_ITSELF, _FOR_A_CALLER])
        objects = bucket.arn_for_objects("*")
        bucket.add_to_resource_policy(deny("ObjectsFromOutside", _OBJECTS, objects, outside))

    def guard_queue(self, queue: sqs.IQueue, *, poller: iam.IRole | None = None) -> None:
        """Denies sending and receiving from outside the VPC.

        `poller`, the function's role, may still receive, because Lambda polls from outside the VPC.
        """
        arn, polling = queue.queue_arn, [poller.role_arn] if poller else []
        senders = self._outside(services=[_AS_ITSELF], unless=_REDRIVE)
        receivers = self._outside(exempt=polling, unless=_REDRIVE)
        queue.add_to_resource_policy(deny("SendingFromOutside", _SENDING, arn, senders))
        queue.add_to_resource_policy(deny("ReceivingFromOutside", _RECEIVING, arn, receivers))

    def _outside(
        self,
        *,
        exempt: Sequence[str] = (),
        services: Sequence[str] = (),
        unless: Mapping[str, str] | None = None,
    ) -> dict[str, object]:
        """The conditions that a call from outside the VPC meets, unless it is allowed there."""
        principals = [*self._settings.outside_principals, *exempt]
        return {
            # Name the VPC and not its endpoints, which may belong to the host app, with ids unknown
            # here.
            "StringNotEquals": {"aws:SourceVpc": self.vpc.vpc_id, **(unless or {})},
            **({"BoolIfExists": dict.fromkeys(services, "false")} if services else {}),
            **({"ArnNotLike": {"aws:PrincipalArn": principals}} if principals else {}),
        }

    @cached_property
    def _https_from_vpc(self) -> ec2.SecurityGroup:
        """The endpoints' security group, which admits HTTPS from the whole VPC.

        Private DNS sends everything in the VPC to an endpoint, so all of it must get in.
        """
        group = ec2.SecurityGroup(
            self, "Https", vpc=self.vpc, allow_all_outbound=False, disable_inline_rules=False
        )
        group.add_ingress_rule(ec2.Peer.ipv4(self.vpc.vpc_cidr_block), ec2.Port.HTTPS)
        acknowledge(group, "AwsSolutions-EC23", "It admits only the VPC's own range, on port 443.")
        return group

    def _new_vpc(self) -> ec2.IVpc:
        """Makes a VPC from L1 resources: `ec2.Vpc` looks up zones in a stack with an `env`."""
        vpc = ec2.CfnVPC(
            self, "Vpc", cidr_block=_CIDR, enable_dns_hostnames=True, enable_dns_support=True
        )
        acknowledge(vpc, "AwsSolutions-VPC7", "It has no route to anything but AWS's endpoints.")
        routes = ec2.CfnRouteTable(self, "Routes", vpc_id=vpc.ref)
        zones, subnet_ids = [], []
        for number, cidr in enumerate(_SUBNET_CIDRS):
            zones.append(Fn.select(number, Fn.get_azs()))
            subnet = ec2.CfnSubnet(
                self,
                f"Subnet{number}",
                vpc_id=vpc.ref,
                cidr_block=cidr,
                availability_zone=zones[-1],
            )
            ec2.CfnSubnetRouteTableAssociation(
                self, f"Subnet{number}Routes", route_table_id=routes.ref, subnet_id=subnet.ref
            )
            subnet_ids.append(subnet.ref)
        return ec2.Vpc.from_vpc_attributes(
            self,
            "Made",
            vpc_id=vpc.ref,
            vpc_cidr_block=_CIDR,
            availability_zones=zones,
            isolated_subnet_ids=subnet_ids,
            isolated_subnet_route_table_ids=[routes.ref] * len(zones),
        )


def _reserve(place: ec2.IVpc | ec2.ISubnet, service: str) -> None:
    """Refuses a second stage's endpoint in one place, which would fail only as it was deployed."""
    marker = f"claimcheck:endpoint:{service}"
    if any(each.type == marker for each in place.node.metadata):
        raise SettingsError(
            f"another stage already makes the {service} endpoint in {place.node.path}: "
            f"add {service!r} to this stage's existing_endpoints"
        )
    place.node.add_metadata(marker, True)
