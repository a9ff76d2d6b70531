"""A letter quotes our own errors, and never a text that may hold the payload."""

from pathlib import Path

from claimcheck import ClaimCheckError, consumer
from claimcheck.testing import Stage


def test_a_letter_quotes_our_own_errors_and_no_text_of_the_handlers():
    def raise_ours(claim):
        raise ClaimCheckError("private")

    stage = Stage()
    stage.add_consumer("first", consumer(lambda x: x.write_output("private", b"")), output=True)
    wrong = {"opens": lambda x: x.upstream["first"].open("pages.json"), "raises": raise_ours}
    for name, handler in wrong.items():
        stage.add_consumer(name, consumer(handler), after=["first"], max_attempts=1)
    stage.upload(b"", id="a")
    stage.settle()
    details = {each.consumer: each.detail for each in stage.letters()}
    assert "NoSuchOutput (the upstream has no output 'pages.json')" in details["opens"]
    assert "ClaimCheckError at" in details["raises"]
    assert "private" not in str(details)


def test_a_producers_error_is_quoted_only_if_its_text_is_fixed():
    stage = Stage()
    wrong = {
        "fixed": lambda claim: stage.upload(b"", key="a", id="b"),
        "id": lambda claim: stage.upload(b"", id="private/../a"),
        "metadata": lambda claim: stage.upload(b"", id="b", metadata={"private name": ""}),
        "path": lambda claim: stage.upload(Path("private.csv")),
    }
    for name, handler in wrong.items():
        stage.add_consumer(name, consumer(handler), max_attempts=1)
    stage.upload(b"", id="a")
    stage.settle()
    details = {each.consumer: each.detail for each in stage.letters()}
    assert details.keys() == wrong.keys()
    assert "(give a key or an id, not both)" in details["fixed"]
    assert "private" not in str(details)
