"""Finding a stage from its parameters."""

import pytest
from botocore.exceptions import ClientError

from claimcheck import ClaimCheckError
from claimcheck.stage.deployment import Deployment, new_session
from tests.support.rig import aws_error


@pytest.mark.parametrize("code", ["ThrottlingException", "AccessDeniedException"])
def test_a_refusal_by_ssm_is_not_taken_for_a_missing_stage(deployment, monkeypatch, code):
    def refuse(**request):
        raise aws_error(code)

    monkeypatch.setattr(deployment.client("ssm"), "get_parameter", refuse)
    with pytest.raises(ClientError, match=code):
        _ = deployment.bucket


@pytest.mark.parametrize("part", ["bucket", "consumers"])
def test_a_stage_that_is_not_there_names_those_that_are(deployment, part):
    with pytest.raises(
        ClaimCheckError, match=r"not deployed.*Deployed there: --name app --stage test"
    ):
        getattr(Deployment("app", "tes", new_session()), part)


@pytest.mark.parametrize("value", ['{"environment":{"CFG":"{"a":1}"}}', "[]"])
def test_a_parameter_that_cannot_be_read_is_named(account, deployment, value):
    account.ssm.put_parameter("/claimcheck/app/test/consumers/w", value)
    with pytest.raises(ClaimCheckError, match="parameter /claimcheck/app/test/consumers/w is not"):
        _ = deployment.consumers
