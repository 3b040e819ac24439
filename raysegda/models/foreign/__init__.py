"""Other libraries' networks. Each is converted to a model file of ours, and can be written back."""

PACKAGES = {"transformers": "transformers", "smp": "segmentation-models-pytorch"}


def packages_for(encoder: str) -> list[str]:
    """What a model with this `model.encoder` needs installed, beside raysegda's own packages."""
    return [package for name, package in PACKAGES.items() if encoder.startswith(f"{name}/")]
