"""A stage that is deployed again and again while its claims are unfinished."""

from dataclasses import replace

from claimcheck.model.config import ConsumerConfig, describe_upstreams
from simulation.world import World

_MODES = ["ordered", "latest", "unordered"]
_NARROW = "claims/a"


class ChangingWorld(World):
    def __init__(self, seed: int) -> None:
        # Another stage than the seed's other plays have. Months cover deletion beside deploys.
        super().__init__(seed + 2 * 10**9, deletes=False)
        if self.rng.random() < 0.5:  # so that a later deploy leaves versions that nobody owes
            self._change(self._first_step(), prefix=_NARROW)
            self._publish()

    def redeploy(self) -> None:
        changes = [self._change_versions, self._change_after, self._change_coverage]
        self.rng.choice(changes)()
        self._publish()
        self.deployed_at = self.scheduler.now
        for key in {each.check.key for each in self.uploads.values()}:
            self.prompt(key)

    def _first_step(self) -> str:
        return self.rng.choice([name for name, config in self.configs.items() if not config.after])

    def _change_versions(self) -> None:
        name = self.rng.choice(list(self.configs))
        mode = self.rng.choice([each for each in _MODES if each != self.configs[name].versions])
        self._change(name, versions=mode)
        self.modes[name].add(mode)
        self.counts["changes of versions"] += 1

    def _change_after(self) -> None:
        """Adds or removes one upstream. Each comes earlier in the alphabet, so none is a cycle."""
        if len(self.configs) < 2:
            self._change_coverage()
            return
        upstream, name = sorted(self.rng.sample(list(self.configs), 2))
        after = sorted(set(self.configs[name].after) ^ {upstream})
        self.counts["upstreams added" if upstream in after else "upstreams removed"] += 1
        self.added_upstreams[name].update({upstream} & set(after))
        self._change(name, after={each: {} for each in after})

    def _change_coverage(self) -> None:
        name, rng = self._first_step(), self.rng
        config = self.configs[name]
        # A glob that every key fits changes only the date from which the consumer owes versions.
        options = {
            "prefix": "" if config.prefix else _NARROW,
            "match": [] if config.match else [["claims/*"]],
        }
        if self.uploads:
            uploaded = rng.choice(list(self.uploads.values())).check.time.timestamp()
            options["since"] = 0 if config.since else uploaded + 1
        option = rng.choice(list(options))
        self.counts[f"changes of {option}"] += 1
        self._change(name, **{option: options[option]})

    def _change(self, changed: str, **options: object) -> None:
        """As in a deploy, each step inherits its types and its coverage from its upstreams."""
        self.trace(f"{changed} now has {options}")
        before = dict(self.configs)
        self.configs[changed] = replace(self.configs[changed], **options)
        for name, config in self.configs.items():
            if upstreams := [self.configs[each] for each in config.after]:
                config = replace(
                    config,
                    after=describe_upstreams(upstreams),
                    types=next(filter(None, (each.types for each in upstreams)), None),
                    prefix=max((each.prefix for each in upstreams), key=len),
                    match=max(each.match for each in upstreams),
                    since=max(each.since for each in upstreams),
                )
            self.configs[name] = replace(config, announce=bool(self.next_steps(name)))
            if _coverage(config) != _coverage(before[name]):
                self.covered_since[name] = self.scheduler.now

    def _publish(self) -> None:
        self.events.rules[:] = [self.rule(name, list(x.after)) for name, x in self.configs.items()]
        self.deployment = self.described(self.clients)


def _coverage(config: ConsumerConfig) -> tuple[object, ...]:
    """What the stack puts in the parameter that dates a consumer's coverage."""
    return config.prefix, config.match, config.since, sorted(config.after)
