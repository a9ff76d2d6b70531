"""This app's settings for a stage, read from cdk.json."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, Self

from aws_cdk import App

from claimcheck.cdk import SettingsError, StageSettings
from claimcheck.cdk.validation import matches, one_of, require


@dataclass(frozen=True, kw_only=True)
class Settings(StageSettings):
    types: Sequence[str] = field(default_factory=lambda: ["auto", "home", "health", "travel"])
    model_id: str | None = None

    @classmethod
    def of(cls, app: App) -> Self:
        context = app.node.try_get_context
        for name in _STAGE_SETTINGS:
            if context(name) is not None:
                raise SettingsError(
                    f"{name} belongs in cdk.json under context.stages.<stage>: as a flag, "
                    "it would be undone by the first deploy that forgets it"
                )
        stage = context("stage") or "dev"
        stages: Any = context("stages") or {}
        with suppress(TypeError, ValueError):  # it is text when given with -c
            stages = json.loads(stages)
        require(isinstance(stages, dict) and stages, "context.stages in cdk.json", stages, "a map")
        require(stage in stages, "stage", stage, one_of(stage, stages))
        require(isinstance(stages[stage], dict), f"stages.{stage}", stages[stage], "a map")
        overrides: dict[str, Any] | None = context("claimcheck:local")  # set by `local up`
        values = stages[stage] | (overrides or {})
        for name in values:
            wanted = one_of(name, _STAGE_SETTINGS)
            require(name in _STAGE_SETTINGS, f"a setting of stage {stage}", name, wanted)
        name = context("name") or "claimcheck"
        local: dict[str, Any] = {} if overrides is None else {"local": True}
        return cls(name=name, stage=stage, **local, **values)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model_id is not None:
            valid = matches(r"[a-z0-9-]+(\.[a-z0-9:-]+)+", self.model_id)
            wanted = "the id of a Bedrock model or inference profile (not an ARN)"
            require(valid, "model_id", self.model_id, wanted)


_STAGE_SETTINGS = [f.name for f in fields(Settings) if f.name not in ("name", "stage", "local")]
