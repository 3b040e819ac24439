"""Which bands a run takes, at what scale, and what the user should hear about that."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from raysegda.config.loading import Settings, as_settings, build
from raysegda.config.schema import Config
from raysegda.config.types import AUTO
from raysegda.data.dataset import Dataset
from raysegda.data.intake import channels
from raysegda.data.sensors import intakes, main_key, shared_bands
from raysegda.errors import InputError

if TYPE_CHECKING:
    from raysegda.models.stored import StoredModel


def settle(
    config: Config, datasets: Mapping[str, Dataset], models: Mapping[str, "StoredModel"]
) -> Settings:
    """The `auto` values that follow from the kind of images. Refuses bands that do not match.

    `models` are those that the run starts or learns from, by key.
    """
    main, order = main_key(datasets), config.model.bands
    bands = datasets[main].manifest.bands
    for key, model in models.items():
        order = model.intake.matching(bands) or () if order == AUTO else order  # type: ignore[assignment]
        if not order or len(channels(order)) != len(model.intake.order):
            raise InputError(
                f"{key} takes {len(model.intake.order)} channels from {model.intake}, and {main} "
                f"has {bands}. List as many of the latter's in model.bands, in the model's order."
            )
    order = shared_bands(config, datasets) if order == AUTO else order
    settings: Settings = {"model.bands": list(order)}
    own = intakes(build(Config, as_settings(config) | settings), datasets)[main]
    if (val := datasets.get("data.val")) and own.matching(val.manifest.bands) is None:
        raise InputError(
            f"data.val has {val.manifest.bands}, and {main} has {own}. Give validation images "
            "with the bands of those that the model is for."
        )
    if not models and any(d.manifest.tiled for key, d in datasets.items() if key != "data.val"):
        sizes = {
            "data.source_size": config.data.source_size,
            "data.target_size": config.data.target_size,
        }
        settings |= {key: None for key, size in sizes.items() if size == AUTO}
    return settings


def band_lines(config: Config) -> list[str]:
    """Nothing for 8-bit RGB that is taken as it is."""
    datasets = {key: Dataset(path) for key, path in config.data.locations.items()}
    found, lines = intakes(config, datasets), []
    if all(intake.plain and intake.order == (1, 2, 3) for intake in found.values()):
        return []
    for key, intake in sorted(found.items()):
        colours, others = (", ".join(map(str, o)) for o in (intake.order[:3], intake.order[3:]))
        unused = [str(band) for band in range(1, intake.count + 1) if band not in intake.order]
        line = f"{key} has {intake}. The encoder sees bands {colours} as red, green and blue"
        line += f"; added to them: {others}" * bool(others)
        lines.append(line + f"; left out: {', '.join(unused)}" * bool(unused) + ".")
    main = found[main_key(found)]
    guessed = main.count > 3 and main.order[:3] == (1, 2, 3) and not all(main.names[:3])
    return lines + ["If other bands are those colours, list them first in model.bands."] * guessed
