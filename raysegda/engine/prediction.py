"""Writing a mask for each image."""

from collections.abc import Callable
from pathlib import Path

from raysegda.data.images import decode_image, encode_png, find_images, name_clashes, read_bytes
from raysegda.errors import InputError, refuse
from raysegda.models.trained import TrainedModel


def plan_masks(images: Path, out: Path) -> dict[Path, Path]:
    """Each image with the file that its mask goes to."""
    if (images / "images").is_dir():
        images /= "images"
    found = [images] if images.is_file() else find_images(images)
    if not found:
        raise InputError(f"There are no images at {images}. Give an image or a folder of them.")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a directory as --out.")
    if any(out.resolve() == path.parent.resolve() for path in found):
        raise InputError(
            f"{out} holds some of the images, which masks could overwrite. Choose another --out."
        )
    if out.resolve() == images.resolve().with_name("labels") and out.exists():
        raise InputError(f"{out} holds the images' true labels. Choose another --out.")
    refuse("Their masks would overwrite one another:", name_clashes((p.stem, p) for p in found))
    return {path: out / f"{path.stem}.png" for path in found}


def write_masks(
    model: TrainedModel, masks: dict[Path, Path], advance: Callable[[int], object]
) -> None:
    """One unreadable image does not keep the others from being done."""
    problems = []
    for image, mask in masks.items():
        try:
            pixels = decode_image(read_bytes(image), image)
        except InputError as error:
            problems.append(str(error))
        else:
            mask.parent.mkdir(parents=True, exist_ok=True)
            mask.write_bytes(encode_png(model.segment(pixels)))
        advance(1)
    refuse(f"Wrote {len(masks) - len(problems)} masks, but not for these images:", problems)
