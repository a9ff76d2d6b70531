"""The emulator's log groups, as `logs` reads them."""

import json
from types import SimpleNamespace

from ministack.core import iam_actions, iam_evaluator
from ministack.services import cloudwatch_logs, lambda_svc

from claimcheck.local import patches
from claimcheck.ops.logs import LogReader, LogSource
from tests.library.test_emulator_patches import unpatch as unpatch
from tests.library.test_logs import A, B, run, said


def test_a_groups_own_arn_allows_searching_it_and_no_other(unpatch):
    patches.apply()
    headers = {"x-amz-target": "Logs_20140328.FilterLogEvents"}

    def allowed(group):
        body = json.dumps({"logGroupName": group}).encode()
        arn = iam_actions.extract_resource_arn("logs", "POST", "/", headers, body, {}, "r", "1")
        return iam_evaluator.fnmatch_iam_cs(arn, "arn:aws:logs:r:1:log-group:mine:*")

    assert (allowed("mine"), allowed("mine-too")) == (True, False)


def test_a_claims_prints_and_its_crash_are_found_in_what_a_function_logged(unpatch):
    patches.apply()
    function = {"FunctionName": "f", "LoggingConfig": {"LogGroup": "printed"}}
    for lines in ([said("handler started"), "dying"], run(B, "b"), run(A, "a", "a")):
        lambda_svc._emit_lambda_logs(function, "1", "\n".join(lines), False, 1)

    def paginate(**request):
        return [json.loads(cloudwatch_logs._filter_log_events(request)[2])]

    client = SimpleNamespace(get_paginator=lambda _: SimpleNamespace(paginate=paginate))
    lines = LogReader(client, [LogSource("reader", "printed", True)], A, print).read(0)
    first_words = [line.message.split()[0] for line in lines]
    assert first_words == ["handler", "dying", "REPORT", "handler", "a", "a", "delivery"]
