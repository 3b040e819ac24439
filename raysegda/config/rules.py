"""How settings depend on one another."""

from raysegda.config.schema import Config
from raysegda.errors import refuse


def check_combination(config: Config) -> None:
    data, train = config.data, config.train
    rules = [
        (not data.source, "data.source is not set. Add data.source=DIR, a labelled dataset."),
        (
            config.uses_target and not data.target,
            "data.target is not set. Add data.target=DIR, or use the preset source-only.",
        ),
        (
            config.prn.enabled and not config.teacher.enabled,
            "prn.enabled needs a teacher. Set teacher.enabled=true, or use the preset prn.",
        ),
        (
            isinstance(train.groups, int) and train.groups < train.workers,
            f"train.workers is {train.workers}, but a step has only {train.groups} groups to deal "
            "out. Use fewer workers, or start a new run with more train.groups.",
        ),
        (
            config.feature_distance.weight > 0 and not config.feature_distance.classes,
            "feature_distance.classes is empty. Name a class, or set feature_distance.weight=0.",
        ),
        (config.prn.band[0] > config.prn.band[1], "prn.band must be [low, high]."),
    ]
    refuse("These settings do not work together:", [text for broken, text in rules if broken])


def why_unused(config: Config, key: str) -> str | None:
    """What keeps `key` from acting under `config`, or None if it acts."""
    conditions = [
        (("teacher.", "pseudo.", "mix."), config.teacher.enabled, "teacher.enabled is false"),
        (("prn.", "contrast.refined"), config.prn.enabled, "prn.enabled is false"),
        (("fourier.",), config.fourier.enabled, "fourier.enabled is false"),
        (("rare_class.",), config.rare_class.enabled, "rare_class.enabled is false"),
        (("contrast.",), config.contrast.weight > 0, "contrast.weight is 0"),
        (
            ("feature_distance.",),
            config.feature_distance.weight > 0,
            "feature_distance.weight is 0",
        ),
    ]
    for prefixes, active, reason in conditions:
        if not active and key.startswith(prefixes) and not reason.startswith(f"{key} "):
            return reason
    return None
