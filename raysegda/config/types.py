"""The building blocks of the settings."""

from collections.abc import Callable
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WrapSerializer, WrapValidator

T = TypeVar("T")

MAX_SIDE, MAX_BANDS, MAX_SOURCES = 16384, 16, 256
AUTO: Any = "auto"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


def _pass_auto(value: Any, handler: Callable[[Any], Any]) -> Any:
    return value if value == AUTO else handler(value)


def _as_pair(value: Any) -> Any:
    return tuple(value) if isinstance(value, list | tuple) else (value, value)


def _as_locations(value: Any) -> Any:
    listed = value if isinstance(value, list | tuple) else [value]
    listed = [str(one) if isinstance(one, PurePath) else one for one in listed]
    if not (0 < len(listed) <= MAX_SOURCES and all(isinstance(one, str) for one in listed)):
        raise ValueError(f"must be a path, or a list of 1 to {MAX_SOURCES} paths")
    return listed[0] if len(listed) == 1 else listed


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
# Bands of an image file, counted from 1.
BandList = Annotated[
    list[Annotated[int, Field(ge=1, le=MAX_BANDS)]], Field(min_length=1, max_length=MAX_BANDS)
]
# [low, high] of a uniform draw, or one number.
ShareRange = Annotated[tuple[Share, Share], BeforeValidator(_as_pair)]
PositiveRange = Annotated[tuple[Positive, Positive], BeforeValidator(_as_pair)]
Locations = Annotated[str | list[str], BeforeValidator(_as_locations)]
