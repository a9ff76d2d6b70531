from claimcheck import Claim, consumer


@consumer
def handler(claim: Claim) -> dict[str, str]:
    return {"output_key": claim.copy_to_output("payload")}
