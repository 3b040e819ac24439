"""The single files that the functions write."""

from collections.abc import Callable
from functools import partial

from raysegda.api.arguments import PathLike, local
from raysegda.errors import InputError
from raysegda.storage.files import make_directory
from raysegda.storage.outputs import Outputs


def file_saver(option: str, file: PathLike, *suffixes: str) -> Callable[[bytes | str], None]:
    """Refuses now a file that could not be written later."""
    path = local(file)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{option}: {path} must be a file that ends in {', '.join(suffixes)}.")
    outputs = Outputs(path.parent, option)
    outputs.check([path.name])
    make_directory(path.parent)
    return partial(outputs.write, path.name)
