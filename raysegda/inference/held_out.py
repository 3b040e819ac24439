"""Which images of a dataset a model was trained on."""

from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import SplitResult, urlsplit

from raysegda.data.dataset import Dataset
from raysegda.data.overlap import shared_images
from raysegda.errors import InputError


def seen_images(trained_on: Mapping[str, str], dataset: Dataset) -> set[str]:
    """Their names. Training data that has moved or changed is known only by its fingerprint."""
    seen: set[str] = set()
    for fingerprint, location in trained_on.items():
        if fingerprint == dataset.manifest.fingerprint:
            seen.update(shared_images(dataset, dataset))
        # A model's file must not choose a server for us to contact.
        elif _store(location) in (None, _store(dataset.location)):
            with suppress(InputError, OSError):
                seen.update(shared_images(dataset, Dataset(location, fingerprint=fingerprint)))
    return seen


def _store(location: str) -> SplitResult | None:
    return urlsplit(location)._replace(path="") if "://" in location else None
