"""Giving a model back to the library that it came from."""

from pathlib import Path

from raysegda.api.arguments import PathLike, local


def save_pretrained(model: PathLike, out: PathLike) -> list[Path]:
    """Write a model that began in another library into the folder `out`, in that library's format.

    transformers and segmentation_models.pytorch then load it with `from_pretrained(out)`. For a
    factory, `out/model.safetensors` is its state_dict. Returns the files.
    """
    folder = local(out)

    from raysegda.models.foreign.saving import write_back
    from raysegda.models.trained import read_model
    from raysegda.tracking.home import local_model

    return write_back(read_model(local_model(str(model))), model, folder)
