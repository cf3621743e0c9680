"""The `check.*` keys."""

from dataclasses import dataclass
from typing import Any

from rankwise import schema


@dataclass
class Check:
    imports: list[str]
    paths: list[str]
    megabytes: float
    max_skew_s: float

    def __post_init__(self) -> None:
        schema.require_at_least(0.001, "check", megabytes=self.megabytes, max_skew_s=self.max_skew_s)


def validate(config: dict[str, Any], world_size: int) -> None:
    schema.load(Check, config.get("check"), "check")
