"""Bringing a run's datasets, which may come from different sensors, to the same channels."""

from collections.abc import Mapping, Sequence

from raysegda.config.schema import Config
from raysegda.data.bands import Bands, family
from raysegda.data.dataset import Dataset
from raysegda.data.intake import Intake, channels
from raysegda.data.survey import typical_size
from raysegda.errors import InputError

BYTE_RANGE = 0.0, 255.0


def main_key(datasets: Mapping[str, object]) -> str:
    """The dataset whose kind of images the model is for."""
    return next(key for key in ("data.target", "data.labelled", "data.source") if key in datasets)


def _is_source(key: str) -> bool:
    return key.startswith("data.source")


def shared_bands(config: Config, datasets: Mapping[str, Dataset]) -> list[int]:
    """All of the main dataset's, unless a source has only some of them, by their names."""
    main = datasets[main_key(datasets)].manifest.bands
    order = main.colours_first()
    for key in filter(_is_source, datasets) if config.data.source_bands is None else ():
        source = datasets[key].manifest.bands
        if Intake.of(main, order).matching(source) is None:
            named = [band for band in order if main.names[band - 1] in set(source.names) - {""}]
            order = named or order
    return order


def intakes(config: Config, datasets: Mapping[str, Dataset]) -> dict[str, Intake]:
    """For each dataset that is trained on, by its key. The main one's is stored with the model."""
    main = main_key(datasets)
    model = _intake(datasets[main], config.model.bands, f"model.bands, of {main}")
    found = {main: model}
    for key in sorted(datasets.keys() - {main, "data.val"}):
        bands, given = datasets[key].manifest.bands, config.data.source_bands
        order = channels(given) if given and _is_source(key) else model.matching(bands)
        if order is None or len(order) != len(model.order):
            raise _unmatched(key, bands, main, model)
        found[key] = _intake(datasets[key], order, f"data.source_bands, of {key}")
    if config.data.source_bands and _is_source(main):
        raise InputError("data.source_bands needs a target. Choose the bands with model.bands.")
    # A few labelled images would give poor statistics of their own.
    if "data.labelled" in found and family(found["data.labelled"].dtype) == family(model.dtype):
        found["data.labelled"] = _scaled_as(found["data.labelled"], model)
    if config.data.scaling == "source":
        source = found.get("data.source")
        if source is None or any(family(i.dtype) != family(source.dtype) for i in found.values()):
            raise InputError(
                "data.scaling=source needs a source with the same type of values as the other "
                "datasets. Set data.scaling=own."
            )
        found = {key: _scaled_as(intake, source) for key, intake in found.items()}
    return found


def labelled_alike(found: Mapping[str, Intake]) -> dict[str, Intake]:
    """Labelled crops share a batch, so either all of them are bytes or all are floats."""
    labelled = found.keys() - {"data.target"}
    if all(found[key].low is None for key in labelled):
        return dict(found)
    ends = [(end,) * len(next(iter(found.values())).order) for end in BYTE_RANGE]
    return {
        key: intake.model_copy(update={"low": ends[0], "high": ends[1]})
        if key in labelled and intake.low is None
        else intake
        for key, intake in found.items()
    }


def _intake(dataset: Dataset, order: Sequence[int], key: str) -> Intake:
    manifest = dataset.manifest
    if max(order) > manifest.bands.count:
        raise InputError(f"{key}: there is no band {max(order)} in {manifest.bands}. Correct it.")
    scale = {"image_size": typical_size(dataset), "to_scale": manifest.to_scale}
    return Intake.of(manifest.bands, order).model_copy(update=scale)


def _scaled_as(intake: Intake, other: Intake) -> Intake:
    return intake.model_copy(update={"low": other.low, "high": other.high})


def _unmatched(key: str, bands: Bands, main: str, model: Intake) -> InputError:
    remedy = (
        "List the bands that both have: the target's in model.bands, and as many of the source's, "
        "in the same order, in data.source_bands."
        if _is_source(key)
        else "Give images with the same bands."
    )
    return InputError(
        f"{key} has {bands}, and it is not clear which of them stand for the bands "
        f"{list(dict.fromkeys(model.order))} of {main}, which has {model}. {remedy}"
    )
