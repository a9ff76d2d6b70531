"""One small app with every kind of principal that the constructs give permissions to."""

from tests.stacks.conftest import Template
from tests.stacks.policies.account import ACCOUNT, REGION, Account

CODE = "functions/archive"
HERE = f"{REGION}:{ACCOUNT}"
_PEOPLE = "producer policy_producer relay operator eraser worker waker administrator stranger"


def deploy(folder, *, existing_bucket=False, **settings):
    import aws_cdk as cdk
    from aws_cdk import aws_iam as iam

    from claimcheck.cdk import ClaimCheck

    app = cdk.App(outdir=str(folder))
    stack = cdk.Stack(app, "Host")
    roles = {
        name: iam.Role(stack, name, assumed_by=iam.AccountRootPrincipal())
        for name in _PEOPLE.split()
    }
    roles["administrator"].add_to_policy(iam.PolicyStatement(actions=["*"], resources=["*"]))
    if settings.get("private_network"):
        settings["outside_principals"] = [roles["operator"].role_arn]
    if existing_bucket:
        settings["bucket"] = cdk.aws_s3.Bucket(stack, "Theirs", versioned=True)
    claims = ClaimCheck(stack, "Claims", types=["invoice"], local=True, **settings)
    topic = f"arn:aws:sns:{HERE}:theirs"
    publish = iam.PolicyStatement(actions=["sns:Publish"], resources=[topic])
    own = {"prefix": "claims/eu/", "output": True, "grants": [publish]}
    pipelines = {
        "plain": claims.add_consumer("plain", code=CODE, **own),
        "loose": claims.add_consumer("loose", code=CODE, versions="unordered", **own),
        "first": claims.add_consumer("first", code=CODE, output=True),
        "chained": claims.add_consumer("chained", code=CODE, after=["first"], announce=True),
        "third": claims.add_consumer("third", code=CODE, after=["chained"]),
        "work": claims.add_consumer("work", worker=True, **own),
        "intake": claims.add_intake("legacy", type="invoice", buckets=["source"]),
    }
    claims.grant_upload(roles["producer"])
    claims.node.find_child("Storage").producer_policy.attach_to_role(roles["policy_producer"])
    claims.grant_relay(roles["relay"], prefix="claims/eu/")
    claims.grant_operate(roles["operator"])
    claims.grant_erase(roles["eraser"])
    claims.grant_work(roles["worker"])
    pipelines["plain"].grant_wake(roles["waker"])
    # The host lets a service write to each bucket in its own name.
    for bucket in filter(None, [claims.bucket, *(x.output_bucket for x in pipelines.values())]):
        bucket.add_to_resource_policy(
            iam.PolicyStatement(
                principals=[iam.ServicePrincipal("ses.amazonaws.com")],
                actions=["s3:PutObject"],
                resources=[bucket.arn_for_objects("mail/*")],
            )
        )
    app.synth()

    storage, sweep = claims.node.find_child("Storage"), claims.node.find_child("Sweep")
    names = {name: role.role_arn for name, role in roles.items()} | {
        "payloads": claims.bucket.bucket_arn,
        "access_logs": (logs := storage.node.try_find_child("AccessLogs")) and logs.bucket_arn,
        "alarm_topic": claims.alarm_topic.topic_arn,
        "key": storage.key and storage.key.key_arn,
        "source": "arn:aws:s3:::source",
        "topic": topic,
        "bus": f"arn:aws:events:{HERE}:event-bus/default",
        "parameters": f"arn:aws:ssm:{HERE}:parameter/claimcheck/claimcheck/dev",
        "sweep": sweep.role.role_arn,
        "sweep_function": sweep.function.function_arn,
        "sweep_log": sweep.log_group.log_group_arn,
        "sweep_alarm": sweep.failed.alarm_arn,
        "loop": sweep.machine.role.role_arn,
        "schedule": sweep.node.find_child("Starter").role_arn,
        "machine": sweep.machine.state_machine_arn,
        "run": f"arn:aws:states:{HERE}:execution:{sweep.machine.state_machine_name}:7f3a",
    }
    for name, each in pipelines.items():
        names |= {
            name: each.role and each.role.role_arn,
            f"{name}_queue": each.queue.queue_arn,
            f"{name}_dlq": each.dead_letter_queue.queue_arn,
            f"{name}_ledger": each.ledger.table_arn,
            f"{name}_log": each.log_group.log_group_arn,
            f"{name}_rule": each.rule and each.rule.attr_arn,
            f"{name}_output": each.output_bucket and each.output_bucket.bucket_arn,
            f"{name}_function": each.function and each.function.function_arn,
            f"{name}_poller": each.poller and each.poller.event_source_mapping_arn,
        }
    present = {name: arn for name, arn in names.items() if arn}
    account = Account(Template(folder / stack.template_file), stack.resolve(present), settings)
    for name in ("sweep", *pipelines):
        account.names[f"{name}_stream"] = account.names[f"{name}_log"].replace("*", "log-stream:a")
    return account
