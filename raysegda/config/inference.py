"""How a trained model is applied to an image."""

from typing import Annotated, Literal

from pydantic import Field

from raysegda.config.types import AUTO, Auto, Precision, Section, Size


class Inference(Section):
    """`auto` is as in the run that trained the model."""

    # Sliding windows of this size, which overlap by half. None segments the frame whole.
    window: Auto[Size | None] = AUTO
    # The class probabilities are averaged over the mirror image and over the frame's scales.
    flip: bool = False
    scales: Annotated[
        list[Annotated[float, Field(ge=0.1, le=4)]], Field(min_length=1, max_length=16)
    ] = [1.0]  # noqa: RUF012
    precision: Precision = AUTO
    # What runs an exported file. `auto` is ONNX Runtime.
    runtime: Auto[Literal["onnxruntime", "openvino"]] = AUTO
