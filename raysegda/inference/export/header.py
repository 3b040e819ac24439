"""What an exported file says about itself, in its metadata."""

import json
from collections.abc import Mapping

from pydantic import BaseModel, Field

from raysegda.data.images import VOID, Box
from raysegda.data.intake import Intake
from raysegda.errors import InputError
from raysegda.storage.files import check_version

FORMAT_VERSION = 1


class Header(BaseModel):
    """Each field is an entry of the metadata, in JSON."""

    format_version: int = FORMAT_VERSION
    classes: list[str] = Field(min_length=1, max_length=VOID)
    unscored: list[str]
    trained_on: dict[str, str]
    intake: Intake
    frame_size: Box | None
    min_side: int
    window: Box | None
    align_corners: bool

    def as_metadata(self) -> dict[str, str]:
        return {key: json.dumps(value) for key, value in self.model_dump(mode="json").items()}

    @classmethod
    def read(cls, metadata: Mapping[str, str], origin: object) -> "Header":
        try:
            own = {key: json.loads(metadata[key]) for key in cls.model_fields if key in metadata}
            check_version(own, FORMAT_VERSION, origin)
            return cls.model_validate(own)
        except ValueError as error:
            raise InputError(f"{origin} has damaged metadata. Export it again.") from error
