"""Grants to principals outside the stage's account, put to the IAM simulator on both sides."""

import copy
import json
import re
from types import SimpleNamespace

import pytest

from claimcheck.model.errors import SettingsError
from tests.stacks.conftest import Template
from tests.stacks.policies.account import ACCOUNT, REGION, Account
from tests.stacks.policies.cases import DELETE, FIND_BUCKET, LIST, READ, WRITE
from tests.stacks.policies.simulator import Call, calls
from tests.stacks.policies.stage import CODE, HERE
from tests.support.docs import block

pytestmark = pytest.mark.usefixtures("synth")  # loading the CDK once is enough
THEIRS, ORGANIZATION = "444455556666", "o-a1b2c3d4e5"
ENV = {"account": ACCOUNT, "region": REGION}
THROUGH_S3 = {"kms:ViaService": f"s3.{REGION}.amazonaws.com"}
ANYTHING = {"Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]}
# Each has a folder of its own name.
PARTNERS = {
    "imported": f"arn:aws:iam::{THEIRS}:role/imported",
    "immutable": f"arn:aws:iam::{THEIRS}:role/immutable",
    "user": f"arn:aws:iam::{THEIRS}:user/user",
    "arn": f"arn:aws:iam::{THEIRS}:role/arn",
    "account": "arn:aws:iam::555566667777:role/any",
    "organization": "arn:aws:iam::666677778888:role/any",
}
RELAY = f"arn:aws:iam::{THEIRS}:role/relay"


def start(folder, env=ENV, **settings):
    import aws_cdk as cdk
    from cdk_nag import AwsSolutionsChecks

    from claimcheck.cdk import ClaimCheck

    app = cdk.App(outdir=str(folder))
    cdk.Validations.of(app).add_plugins(AwsSolutionsChecks(app))  # a finding fails the synthesis
    stack = cdk.Stack(app, "Host", env=env)
    settings = {name: x(cdk, stack) if callable(x) else x for name, x in settings.items()}
    claims = ClaimCheck(stack, "Claims", local=True, alarm_email="a@example.com", **settings)

    def role(arn, **options):
        return cdk.aws_iam.Role.from_role_arn(stack, f"R{len(stack.node.children)}", arn, **options)

    def deploy(**names):
        said = app.synth().get_stack_by_name("Host").messages
        key = claims.bucket.encryption_key
        names |= {"payloads": claims.bucket.bucket_arn, **({"key": key.key_arn} if key else {})}
        names["parameters"] = f"arn:aws:ssm:{HERE}:parameter/claimcheck/claimcheck/dev"
        account = Account(
            template := Template(folder / "Host.template.json"), stack.resolve(names), {}
        )
        account.template, account.said = template, [str(each.entry.data) for each in said]
        return account

    return SimpleNamespace(
        cdk=cdk, iam=cdk.aws_iam, app=app, stack=stack, claims=claims, role=role, deploy=deploy
    )


@pytest.fixture(scope="module", params=[ENV, None], ids=["env", "no env"])
def shared(request, tmp_path_factory):
    host = start(tmp_path_factory.mktemp("partners"), request.param, kms=True)
    iam, claims = host.iam, host.claims
    grantees = {
        "imported": host.role(PARTNERS["imported"]),
        "immutable": host.role(PARTNERS["immutable"], mutable=False),
        "user": iam.User.from_user_arn(host.stack, "User", PARTNERS["user"]),
        "arn": iam.ArnPrincipal(PARTNERS["arn"]),
        "account": iam.AccountPrincipal("555566667777"),
        "organization": iam.OrganizationPrincipal(ORGANIZATION),
        "service": iam.ServicePrincipal("ses.amazonaws.com"),
        "ours": host.role(ours := f"arn:aws:iam::{ACCOUNT}:role/ours"),
    }
    for name, grantee in grantees.items():
        assert claims.grant_upload(grantee, prefix=f"claims/{name}/").success
    claims.grant_relay(host.role(RELAY), prefix="claims/relay/")
    namesake = f"arn:aws:iam::{ACCOUNT}:role/imported"
    return host.deploy(**PARTNERS, relay=RELAY, ours=ours, namesake=namesake)


def holding(account, who, *policies):
    changed = copy.copy(account)
    changed.identity_policies = account.identity_policies | {account.names[who]: list(policies)}
    return changed


def published_for(account, who):
    """The document that synthesis tells us to send to this partner."""
    outputs = {
        x for each in account.said for x in re.findall(r"output (\w*PartnerPolicy\w+)", each)
    }
    (found,) = [x for x in map(account.policy_in, outputs) if f"claims/{who}/*" in json.dumps(x)]
    return found


def as_member(who, made):
    organization = ORGANIZATION if who == "organization" else "o-0000000000"
    return [
        Call(x.action, x.resource, x.context | {"aws:PrincipalOrgID": organization}) for x in made
    ]


def uploading(folder):
    return [
        *calls(WRITE, f"{{payloads}}/claims/{folder}/a.csv"),
        *calls("kms:GenerateDataKey Decrypt", "{key}", THROUGH_S3),
    ]


@pytest.mark.parametrize("who", PARTNERS)
def test_a_partner_uploads_once_it_has_added_the_published_policy(allows, shared, who):
    needed = as_member(who, uploading(who))
    ready = holding(shared, who, published_for(shared, who))
    assert [call for call in needed if not allows(ready, who, call)] == []
    assert [call for call in needed if allows(holding(shared, who), who, call)] == []


@pytest.mark.parametrize("who", PARTNERS)
def test_a_partners_administrator_gets_no_more_than_the_grant(allows, shared, who):
    own = f"{{payloads}}/claims/{who}/a.csv"
    beyond = [
        *calls(WRITE, "{payloads}/claims/ours/a.csv {payloads}/claims/a.csv"),
        *calls(READ, own),
        *calls(DELETE, own),
        *calls(LIST, "{payloads}"),
        *calls("kms:Decrypt GenerateDataKey", "{key}"),
        *calls("kms:Decrypt", "{key}", {"kms:ViaService": f"sqs.{REGION}.amazonaws.com"}),
    ]
    administrator = holding(shared, who, ANYTHING)
    assert [x for x in as_member(who, beyond) if allows(administrator, who, x)] == []


def test_a_stranger_to_the_organization_is_kept_out(allows, shared):
    stranger = holding(shared, "organization", ANYTHING)
    tried = as_member("stranger", uploading("organization"))
    assert [call for call in tried if allows(stranger, "organization", call)] == []


def test_a_partners_relay_commits_and_lists_only_under_its_prefix(allows, shared):
    ready, own = holding(shared, "relay", published_for(shared, "relay")), "claims/relay/a.csv"
    actions = "s3:PutObject AbortMultipartUpload ListMultipartUploadParts GetObjectVersionTagging"
    needed = [
        *calls(actions, f"{{payloads}}/{own}"),
        Call("s3:ListBucketVersions", "{payloads}", {"s3:prefix": own}),
        *calls("kms:GenerateDataKey Decrypt", "{key}", THROUGH_S3),
    ]
    assert [call for call in needed if not allows(ready, "relay", call)] == []
    everything = Call("s3:ListBucketVersions", "{payloads}", {"s3:prefix": "claims/"})
    assert not allows(holding(shared, "relay", ANYTHING), "relay", everything)


@pytest.mark.parametrize("source", [ACCOUNT, THEIRS])
def test_a_service_writes_only_for_the_stages_account(allows, shared, source):
    for_whom = {"aws:SourceAccount": source}
    for call in (
        Call("s3:PutObject", "{payloads}/claims/service/a.eml", for_whom),
        Call("kms:GenerateDataKey", "{key}", for_whom),
    ):
        assert allows(shared, "ses.amazonaws.com", call) == (source == ACCOUNT)


def test_an_imported_role_of_our_own_gets_its_policy_and_a_partners_namesake_none(allows, shared):
    needed = [*uploading("ours"), *FIND_BUCKET]
    assert [call for call in needed if not allows(shared, "ours", call)] == []
    assert shared.identity_policies[shared.names["namesake"]] == []


def test_a_role_in_another_accounts_stack_gets_its_side_too(allows, tmp_path):
    host = start(tmp_path, kms=True)
    theirs = host.cdk.Stack(host.app, "Theirs", env=ENV | {"account": THEIRS})
    trusting = {"assumed_by": host.iam.AccountRootPrincipal()}
    with pytest.raises(SettingsError, match=r"Theirs/Nameless.*give it a role_name"):
        host.claims.grant_upload(host.iam.Role(theirs, "Nameless", **trusting))
    host.claims.grant_upload(
        host.iam.Role(theirs, "Api", role_name="api", **trusting), prefix="claims/api/"
    )
    account = host.deploy(api=f"arn:aws:iam::{THEIRS}:role/api")
    document = Template(tmp_path / theirs.template_file)["ApiDefaultPolicy"]["PolicyDocument"]
    ready = holding(account, "api", account._resolve(document))
    assert [call for call in uploading("api") if not allows(ready, "api", call)] == []
    assert not allows(ready, "api", Call("s3:PutObject", "{payloads}/claims/a.csv"))
    assert host.stack.dependencies == [theirs]


def test_the_manuals_partner_can_upload(allows, tmp_path):
    host = start(tmp_path)
    exec(
        block("docs/recipes/let-a-partner-upload.md", "In your stack, for a partner"),
        {"claims": host.claims},
    )
    account = host.deploy(acme=f"arn:aws:iam::{THEIRS}:role/uploader")
    ready = holding(account, "acme", published_for(account, "acme"))
    assert allows(ready, "acme", Call("s3:PutObject", "{payloads}/claims/acme/march.csv"))


@pytest.fixture(scope="module")
def refusing(tmp_path_factory):
    host = start(tmp_path_factory.mktemp("refusing"))
    host.worker = host.claims.add_consumer("work", worker=True)
    return host


def within_the_account(host):
    claims, worker = host.claims, host.worker
    stages = [claims.grant_status, claims.grant_operate, claims.grant_erase, claims.grant_work]
    return [*stages, worker.grant_work, worker.grant_wake, worker.grant_logging]


@pytest.mark.parametrize("kind", ["role", "user", "account", "arn", "organization", "service"])
def test_a_grant_that_needs_the_stages_account_refuses_anyone_else_by_name(refusing, kind):
    iam = refusing.iam
    grantee, name = {
        "role": lambda: (role := refusing.role(RELAY), role.node.path),
        "user": lambda: (iam.User.from_user_arn(refusing.stack, "U", PARTNERS["user"]), "Host/U"),
        "account": lambda: (iam.AccountPrincipal(THEIRS), THEIRS),
        "arn": lambda: (iam.ArnPrincipal(RELAY), RELAY),
        "organization": lambda: (iam.OrganizationPrincipal(ORGANIZATION), ORGANIZATION),
        "service": lambda: (iam.ServicePrincipal("ses.amazonaws.com"), "ses.amazonaws.com"),
    }[kind]()
    for grant in within_the_account(refusing):
        says = f"{grant.__name__} cannot be given .*{name}.*Make a role in the stage's account"
        with pytest.raises(SettingsError, match=says):
            grant(grantee)


@pytest.mark.parametrize("options", [{"worker": True}, {"code": CODE}])
def test_a_consumer_refuses_another_accounts_role(refusing, options):
    with pytest.raises(SettingsError, match=r"consumer 'far': role cannot.*stage's own account"):
        refusing.claims.add_consumer("far", role=refusing.role(RELAY), **options)


def test_what_no_buckets_policy_should_name_is_refused(refusing):
    iam, group = refusing.iam, f"arn:aws:iam::{THEIRS}:group/ops"
    for grantee, says in (
        (iam.AnyPrincipal(), "public"),
        (iam.StarPrincipal(), "public"),
        (iam.WebIdentityPrincipal("accounts.example.com"), "only accounts, ARNs and services"),
        (iam.Group.from_group_arn(refusing.stack, "Group", group), "cannot name it"),
        (RELAY, "one such as an iam.Role"),
    ):
        with pytest.raises(SettingsError, match=says):
            refusing.claims.grant_upload(grantee)


@pytest.mark.parametrize(
    ("operator", "key", "value", "names_one"),
    [
        ("Bool", "aws:SecureTransport", "true", False),
        ("IpAddress", "aws:SourceIp", "203.0.113.0/24", False),
        ("StringNotEquals", "aws:PrincipalAccount", THEIRS, False),
        ("StringEqualsIfExists", "aws:PrincipalOrgID", ORGANIZATION, False),
        ("ForAllValues:StringLike", "aws:PrincipalOrgPaths", [f"{ORGANIZATION}/*"], False),
        ("StringLike", "aws:PrincipalAccount", [THEIRS, "*"], False),
        ("ArnLike", "aws:PrincipalArn", "arn:aws:iam::*:role/uploader", False),
        ("ArnLike", "aws:PrincipalArn", f"arn:aws:iam::{THEIRS}:role/up-*", True),
        ("ForAnyValue:StringLike", "aws:PrincipalOrgPaths", [f"{ORGANIZATION}/*"], True),
        ("StringEquals", "aws:principalaccount", [THEIRS, ACCOUNT], True),
    ],
)
def test_everyone_is_let_in_only_under_a_condition_that_names_the_caller(
    refusing, operator, key, value, names_one
):
    for everyone in (refusing.iam.AnyPrincipal(), refusing.iam.StarPrincipal()):
        grantee = everyone.with_conditions({operator: {key: value}})
        if names_one:
            assert refusing.claims.grant_upload(grantee).success
        else:
            with pytest.raises(SettingsError, match=r"no condition that names the caller.*public"):
                refusing.claims.grant_upload(grantee)


def test_a_principal_that_could_not_upload_is_refused_by_name(refusing):
    iam, tls = refusing.iam, {"Bool": {"aws:SecureTransport": "true"}}
    own = iam.Role(refusing.stack, "Api", assumed_by=iam.AccountRootPrincipal())
    service, account = iam.ServicePrincipal("ses.amazonaws.com"), iam.AccountPrincipal(THEIRS)
    pattern = f"arn:aws:iam::{THEIRS}:role/up-*"
    for grantee, says in (
        (iam.ArnPrincipal(pattern), "role/up-.*cannot hold a wildcard"),
        (refusing.role(pattern), "Host/R.*cannot hold a wildcard"),
        (iam.ArnPrincipal(f"arn:aws:iam::{THEIRS}:group/ops"), "group/ops.*cannot name a group"),
        (iam.CompositePrincipal(service, account), f"{THEIRS}.*once for each"),
        (iam.PrincipalWithConditions(own, tls), "Host/Api.*role or user itself"),
        (iam.CompositePrincipal(account, own), "Host/Api.*role or user itself"),
    ):
        for grant in (refusing.claims.grant_upload, refusing.claims.grant_relay):
            with pytest.raises(SettingsError, match=says):
                grant(grantee)
    for grantee in (
        iam.PrincipalWithConditions(refusing.role(RELAY), tls),
        iam.AccountPrincipal(ACCOUNT).with_conditions(tls),
        iam.CompositePrincipal(account, iam.ArnPrincipal(RELAY)),
    ):
        assert refusing.claims.grant_upload(grantee).success


def test_a_service_stays_confined_unless_its_own_condition_names_a_source(refusing):
    for condition, is_confined in (
        ({"StringNotEquals": {"aws:SourceAccount": THEIRS}}, True),
        ({"ArnLike": {"aws:SourceArn": f"arn:aws:ses:*:{THEIRS}:*"}}, False),
    ):
        service = refusing.iam.ServicePrincipal("ses.amazonaws.com").with_conditions(condition)
        (statement,) = refusing.claims.grant_upload(service).resource_statements
        assert ("StringEquals" in statement.conditions) == is_confined


def existing_bucket(cdk, stack):
    return cdk.aws_s3.Bucket.from_bucket_name(stack, "Bucket", "theirs")


def imported_key(cdk, stack):
    return cdk.aws_kms.Key.from_key_arn(stack, "Key", f"arn:aws:kms:{HERE}:key/7f3a")


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"bucket": existing_bucket}, "an existing one is never changed. Make a role"),
        ({"encryption_key": imported_key}, "an imported one cannot be changed. Make a role"),
        ({"private_network": True}, "List it in outside_principals"),
    ],
)
def test_a_partner_whom_the_stage_cannot_let_in_is_refused(tmp_path, settings, says):
    host = start(tmp_path, **settings)
    for grant in (host.claims.grant_upload, host.claims.grant_relay):
        for grantee in (host.role(RELAY), host.iam.AccountPrincipal(THEIRS)):
            with pytest.raises(SettingsError, match=f"{grant.__name__} cannot be given.*{says}"):
                grant(grantee)


def test_a_listed_partner_gets_through_a_private_networks_denials(allows, tmp_path):
    listed = [f"arn:aws:iam::{THEIRS}:role/imp*"]
    host = start(tmp_path, private_network=True, outside_principals=listed)
    host.claims.grant_upload(host.role(PARTNERS["imported"]), prefix="claims/imported/")
    host.claims.grant_upload(host.iam.ArnPrincipal(RELAY), prefix="claims/relay/")
    account = host.deploy(imported=PARTNERS["imported"], relay=RELAY)
    for who in ("imported", "relay"):
        ready = holding(account, who, published_for(account, who))
        put = Call("s3:PutObject", f"{{payloads}}/claims/{who}/a.csv")
        assert allows(ready, who, put, inside=False) == (who == "imported")
    (warning,) = [each for each in account.said if "claimcheck:outside-principal" in each]
    assert RELAY in warning


def test_a_stack_with_no_env_refuses_another_accounts_role_as_it_is_deployed(tmp_path):
    host = start(tmp_path, None, bucket=existing_bucket)
    host.worker = host.claims.add_consumer("work", worker=True)
    grants = [host.claims.grant_upload, *within_the_account(host)]
    accounts = [f"{n:012}" for n in range(len(grants))]
    for grant, number in zip(grants, accounts, strict=True):
        grant(host.role(f"arn:aws:iam::{number}:role/api"))
        grant(host.iam.Role.from_role_name(host.stack, f"Ours{number}", "ours"))
    host.app.synth()
    rules = Template(tmp_path / "Host.template.json").json["Rules"]
    asserted = [x for id, each in rules.items() if "Grantees" in id for x in each["Assertions"]]
    assert sorted(each["Assert"]["Fn::Equals"][1] for each in asserted) == accounts
    assert all(each["Assert"]["Fn::Equals"][0] == {"Ref": "AWS::AccountId"} for each in asserted)
    assert all("cannot be given Host/R" in each["AssertDescription"] for each in asserted)


def test_a_token_is_a_partner_as_an_arn_principal_and_is_warned_of_as_a_role(tmp_path):
    host = start(tmp_path)
    arns = {x: host.cdk.Fn.import_value(x) for x in ("Named", "Immutable", "Mutable")}
    host.claims.grant_upload(host.iam.ArnPrincipal(arns["Named"]))
    host.claims.grant_upload(host.role(arns["Immutable"], mutable=False))
    host.claims.grant_upload(mutable := host.role(arns["Mutable"]))
    said = [str(each.entry.data) for each in host.app.synth().get_stack_by_name("Host").messages]
    policy = json.dumps(Template(tmp_path / "Host.template.json")["ClaimsStoragePayloadsPolicy"])
    assert [name for name in arns if f'"{name}"' in policy] == ["Named", "Immutable"]
    (warning,) = [each for each in said if "claimcheck:unknown-account" in each]
    assert mutable.node.path in warning


def test_a_policy_can_be_the_grantee(tmp_path):
    host = start(tmp_path)
    policy = host.iam.ManagedPolicy(host.stack, "Theirs")
    host.claims.grant_upload(policy)
    host.claims.add_consumer("work", worker=True).grant_wake(policy)
    granted = json.dumps(host.stack.resolve(policy.document))
    assert all(action in granted for action in ("s3:PutObject", "dynamodb:UpdateItem"))
    with pytest.raises(SettingsError, match="Host/Theirs: only a role, user or group"):
        host.claims.grant_operate(policy)
