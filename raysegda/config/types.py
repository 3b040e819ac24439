"""The building blocks of the settings."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WrapSerializer, WrapValidator

T = TypeVar("T")

MAX_SIDE = 16384
AUTO: Any = "auto"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


def _pass_auto(value: Any, handler: Callable[[Any], Any]) -> Any:
    return value if value == AUTO else handler(value)


def _as_pair(value: Any) -> Any:
    return tuple(value) if isinstance(value, list | tuple) else (value, value)


# Typed as T because runs.resolve replaces every "auto" before anything reads it.
Auto = Annotated[T, WrapValidator(_pass_auto), WrapSerializer(_pass_auto)]

Precision = Literal["auto", "bf16", "fp16", "fp32"]
Count = Annotated[int, Field(ge=1, le=10**8)]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Side = Annotated[int, Field(ge=32, le=MAX_SIDE)]
# [width, height], or one number for a square.
Size = Annotated[tuple[Side, Side], BeforeValidator(_as_pair)]
# [low, high] of a uniform draw, or one number.
ShareRange = Annotated[tuple[Share, Share], BeforeValidator(_as_pair)]
PositiveRange = Annotated[tuple[Positive, Positive], BeforeValidator(_as_pair)]
