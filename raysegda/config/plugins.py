"""Finding users' own classes by `module:Name`."""

from pkgutil import resolve_name

from raysegda.errors import InputError


def find_class[T](key: str, name: object, base: type[T]) -> type[T]:
    try:
        found = resolve_name(str(name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{key}: cannot import {name} ({error}). Write module:Name, and install the module "
            "or put its folder on PYTHONPATH, on every node."
        ) from error
    # Also keeps a model file from naming an arbitrary function to call.
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{key}: {name} must subclass {base.__module__}.{base.__name__}.")
    return found
