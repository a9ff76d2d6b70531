"""The promise, as a scenario asks for it once its stage has settled. No sweep has to help."""

from simulation.search.handlers import Called
from simulation.search.record import FINAL
from simulation.search.stage import SmallStage
from simulation.search.world import Violation


def assert_promise(stage: SmallStage) -> None:
    stored = [version for version in stage.checks if stage.is_stored(version)]
    for name, config in stage.configs.items():
        for version in stored:
            if all(stage.state(each, version) == "done" for each in config.after):
                _require_an_end(stage, name, version)
        if config.versions != "unordered":
            for key in sorted({stage.checks[version].key for version in stored}):
                _require_newest_last(stage, name, [x for x in stored if stage.checks[x].key == key])


def assert_mirrored(stage: SmallStage) -> None:
    """Each mirror's store equals the bucket, whether or not it drops a repeated idempotency key."""
    for name in stage.configs:
        first_of_each_key: dict[str, str | None] = {}
        for each in stage.calls(name):
            first_of_each_key.setdefault(each.idempotency_key, each.content)
            _require_inputs_that_agree(name, each)
        for written in (stage.mirrored(name), first_of_each_key.values()):
            if (stored := [None, *written][-1]) != stage.content():
                raise Violation(f"{name} stores {stored}, and the bucket holds {stage.content()}")


def _require_inputs_that_agree(name: str, called: Called) -> None:
    contents = {result and result["content"] for result in called.inputs.values()}
    if called.content and contents - {called.content}:
        raise Violation(f"{name} read {called.content}, with upstream results of other contents")


def _require_an_end(stage: SmallStage, name: str, version: str) -> None:
    state = stage.state(name, version)
    if state == "dead" and version not in stage.letters(name):
        raise Violation(f"{version} is dead for {name}, and has no letter")
    if state not in (*FINAL, "dead"):
        raise Violation(f"{version} is unfinished for {name}, and nothing will bring it back")
    if state == "done":
        last = {each: stage.commits(each, version)[-1] for each in stage.configs[name].after}
        if stage.commits(name, version)[-1]["inputs"] != last:
            raise Violation(f"{name} did not end {version} on its upstreams' last commits")


def _require_newest_last(stage: SmallStage, name: str, oldest_first: list[str]) -> None:
    done = [each for each in oldest_first if stage.state(name, each) == "done"]
    ran = [each for each in stage.ran(name) if each in oldest_first]
    if done and oldest_first.index(ran[-1]) < oldest_first.index(done[-1]):
        raise Violation(f"the effect of {ran[-1]} came after that of {done[-1]} for {name}")
