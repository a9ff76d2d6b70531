"""Synthesis warns of a consumer that may write where it reads, and of no other."""

import re

import pytest

from tests.stacks.test_construct import CODE, warnings_of

# Each case has a folder of its own. Those whose names start with `loop` can feed themselves.
CASES = {}


def case(add):
    CASES[add.__name__.replace("_", "-")] = add
    return add


class Host:
    def __init__(self, cdk, claims, stack, name):
        self.cdk, self.iam, self.claims, self.stack = cdk, cdk.aws_iam, claims, stack
        self.name, self.folder = name, f"{name}/"

    def role(self, **options):
        anyone = self.iam.AccountRootPrincipal()
        return self.iam.Role(self.stack, f"Role-{self.name}", assumed_by=anyone, **options)

    def add(self, suffix="", **options):
        """A worker with a role, unless it is given code. That is quicker to synthesize."""
        if "code" not in options:
            options = {"worker": True, "role": options.get("role") or self.role()} | options
        where = {} if options.keys() & {"after", "folder"} else {"prefix": self.folder}
        return self.claims.add_consumer(self.name + suffix, scope=self.stack, **where | options)

    def upstream(self, **options):
        options = {"prefix": self.folder} | options
        return self.claims.add_consumer(f"{self.name}-a", worker=True, scope=self.stack, **options)

    def writing(self, keys="*", actions="s3:PutObject", **more):
        arn = self.claims.bucket.arn_for_objects(self.folder + keys)
        return self.iam.PolicyStatement(actions=[actions], resources=[arn], **more)


@case
def loop_grants(host):
    host.add(code=CODE, grants=[host.writing()])


@case
def loop_mirror_tags(host):
    host.add(versions="mirror", grants=[host.writing(actions="s3:PutObjectTagging")])


@case
def loop_mirror_deletes(host):
    host.add(versions="mirror", grants=[host.writing(actions="s3:DeleteObject")])


def add_folder(host, grant):
    host.add(folder=f"{host.folder}*/", complete_when="_SUCCESS", match="*.csv", grants=[grant])


@case
def loop_folder_marker(host):
    add_folder(host, host.writing("*/_SUCCESS"))


@case
def loop_folder_member(host):
    add_folder(host, host.writing("*.csv"))


@case
def folder_deletes_its_files(host):
    add_folder(host, host.writing(actions="s3:DeleteObject"))


@case
def folder_writes_beside_its_folders(host):
    add_folder(host, host.writing("summary.csv"))


@case
def tags_but_no_mirror(host):
    host.add(grants=[host.writing(actions="s3:PutObjectTagging")])


@case
def mirror_only_reads(host):
    host.add(versions="mirror", output=True)


@case
def loop_grant_write(host):
    host.claims.bucket.grant_write(host.add(code=CODE), f"{host.folder}out/*")


@case
def loop_grant_upload(host):
    host.claims.grant_upload(host.add(), prefix=host.folder)


@case
def loop_inline(host):
    document = host.iam.PolicyDocument(statements=[host.writing(actions="S3:Put*")])
    host.add(role=host.role(inline_policies={"Own": document}))


@case
def loop_managed(host):
    policy = host.iam.ManagedPolicy(host.stack, "Managed", statements=[host.writing()])
    host.add(role=host.role(managed_policies=[policy]))


@case
def loop_imported(host):
    role = host.iam.Role.from_role_name(host.stack, "Imported", "imported")
    host.add(role=role).grant_principal.add_to_principal_policy(host.writing())


@case
def loop_immutable(host):
    role = host.iam.Role.from_role_name(host.stack, "Immutable", "immutable", mutable=False)
    host.claims.bucket.grant_put(host.add(role=role), f"{host.folder}*")


@case
def loop_user(host):
    user = host.iam.User(host.stack, "Machine")
    host.add().grant_work(user)
    host.claims.grant_upload(user, prefix=host.folder)


@case
def loop_bucket_policy(host):
    role = host.iam.Role.from_role_name(host.stack, "Named", "named")
    host.add(role=role)
    host.claims.bucket.add_to_resource_policy(host.writing(principals=[role]))


@case
def loop_upstream(host):
    host.add(after=[host.upstream().options.name], match="*.csv", grants=[host.writing("*.csv")])


@case
def loop_by_suffix(host):
    host.add(match="*.CSV", grants=[host.writing("out/*.csv")])


@case
def apart_by_folder(host):
    host.add(prefix=f"{host.folder}in/", grants=[host.writing("out/*"), host.writing("IN/*")])


@case
def apart_by_match(host):
    host.add(match="*.csv", grants=[host.writing("*.parquet")])


@case
def apart_by_ignore(host):
    host.add(ignore="*/thumbnails/*", grants=[host.writing("thumbnails/*")])


@case
def apart_by_denial(host):
    denial = host.writing("in/*", effect=host.iam.Effect.DENY)
    host.add(prefix=f"{host.folder}in/", grants=[host.writing(), denial])


@case
def apart_as_it_only_tags(host):
    host.add(output=True, grants=[host.writing(actions="s3:PutObjectTagging")])


@case
def apart_in_another_bucket(host):
    host.cdk.aws_s3.Bucket.from_bucket_name(host.stack, "Other", "other").grant_write(host.add())


@case
def apart_as_it_feeds_another(host):
    host.upstream(prefix=f"{host.folder}next/")
    host.add(prefix=f"{host.folder}in/", grants=[host.writing("next/*")])


def warned_of(app):
    found = re.findall(
        r"consumer (\S+) may write.* such as '(.*?)'", "\n".join(warnings_of(app.synth()))
    )
    return dict(found)


def new_stage(folder, **given):
    import aws_cdk as cdk

    from claimcheck.cdk import ClaimCheck, StageSettings, Storage

    app = cdk.App(outdir=str(folder))
    storage = Storage(cdk.Stack(app, "Data"), "Storage", StageSettings(local=True, **given))
    return cdk, app, ClaimCheck(cdk.Stack(app, "Host"), "Claims", storage=storage), storage


@pytest.fixture(scope="module")
def warned(synth, tmp_path_factory):
    import aws_cdk as cdk

    from claimcheck.cdk import ClaimCheck

    app = cdk.App(outdir=str(tmp_path_factory.mktemp("loops")))
    claims = ClaimCheck(home := cdk.Stack(app, "Host"), "Claims", local=True, retention_days=None)
    stacks = [home, cdk.Stack(app, "More")]
    for number, (name, add) in enumerate(CASES.items()):
        add(Host(cdk, claims, stacks[number % 2], name))
    return warned_of(app)


@pytest.mark.parametrize("name", CASES)
def test_only_a_grant_that_overlaps_the_coverage_is_warned_of(warned, name):
    mine = {each: key for each, key in warned.items() if each in (name, f"{name}-a")}
    assert list(mine) == ([name] if name.startswith("loop") else [])
    assert all(key.startswith(f"{name}/") for key in mine.values())


@pytest.mark.usefixtures("synth")
def test_wide_grants_and_a_ring_of_two_are_warned_of_with_the_bucket_in_another_stack(tmp_path):
    cdk, app, claims, storage = new_stage(tmp_path)
    stack, iam = cdk.Stack.of(claims), cdk.aws_iam
    names = ("ping", "pong", "storage", "star", "full", "producer", "elsewhere")
    added = {name: Host(cdk, claims, stack, name).add() for name in names[:5]}
    claims.grant_upload(added["ping"], prefix="pong/")
    claims.bucket.grant_put(added["pong"], "ping/*")
    storage.bucket.grant_put(added["storage"], "storage/*")
    everything = iam.PolicyStatement(actions=["s3:*"], resources=["*"])
    added["star"].role.add_to_principal_policy(everything)
    full = iam.ManagedPolicy.from_aws_managed_policy_name("AmazonS3FullAccess")
    added["full"].role.add_managed_policy(full)
    for name, prefix in (("producer", "claims/web/"), ("elsewhere", "elsewhere/")):
        consumer = Host(cdk, claims, stack, name).add(prefix=prefix)
        consumer.role.add_managed_policy(storage.producer_policy)
    assert set(warned_of(app)) == set(names) - {"elsewhere"}
