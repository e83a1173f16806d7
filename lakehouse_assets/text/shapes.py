"""What a schema that comes with some text says of its values."""

from dataclasses import dataclass, field
from typing import Literal

from storage_core.types.datatypes import Type

MAX_DIGITS = 38


@dataclass(frozen=True)
class Shape:
    """What a schema says of a value. `digits` is a decimal's scale, or the fraction digits of a time unit."""

    type: Type
    spelling: Literal["plain", "decimal", "scaled", "days", "instant", "time", "json"] = "plain"
    digits: int = 0
    children: dict[str, "Shape"] = field(default_factory=dict)
