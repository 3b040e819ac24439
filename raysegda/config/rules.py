"""How settings depend on one another."""

from raysegda.config.schema import Config
from raysegda.config.types import AUTO
from raysegda.errors import refuse


def check_combination(config: Config) -> None:
    data, train, source = config.data, config.train, config.source.enabled
    located = data.benchmark and data.root
    remedy = "data.root=DIR" if data.benchmark else "{}=DIR"
    needs_teacher = {
        "prn.enabled": config.prn.enabled,
        "mic.weight": config.mic.weight,
        "tcr.keep": config.tcr.keep,
        "strong_view.enabled": config.strong_view.enabled,
        "pseudo.negative_weight": config.pseudo.negative_weight,
        "model.renormalise": config.model.renormalise is True,
        "teacher.is_result": config.teacher.is_result,
        "teacher.update": config.teacher.update != "ema",
        "source.enabled=false": not source,
    }
    needs_source = {
        "prn.enabled": config.prn.enabled,
        "fourier.enabled": config.fourier.enabled,
        "dsu.probability": config.dsu.probability,
        "rare_class.enabled": config.rare_class.enabled,
        "feature_distance.weight": config.feature_distance.weight,
        "mic.images=both": config.mic.images == "both",
    }
    rules = [
        (
            source and not (data.source or located),
            f"data.source is not set. Add {remedy.format('data.source')}.",
        ),
        (
            config.uses_target and not (data.target or located),
            f"data.target is not set. Add {remedy.format('data.target')}.",
        ),
        (data.root and not data.benchmark, "data.root needs a benchmark preset. Add one."),
        (
            not source and not config.model.init,
            "Source-free training starts from a trained model. Add model.init=MODEL.",
        ),
        *(
            (on and not config.teacher.enabled, f"{key} needs a teacher. Set teacher.enabled=true.")
            for key, on in needs_teacher.items()
        ),
        *(
            (
                on and not source,
                f"{key} needs source data. Turn it off, or set source.enabled=true.",
            )
            for key, on in needs_source.items()
        ),
        (
            config.prn.enabled and config.pseudo.rule != "confidence",
            "PRN chooses its own pseudo-labels. Set pseudo.rule=confidence.",
        ),
        (
            config.dsu.probability and data.batch < 2,
            "DSU measures the spread across a batch. Set data.batch to 2 or more.",
        ),
        (
            train.groups != AUTO and train.groups < train.workers,
            f"train.workers is {train.workers}, but a step has only {train.groups} groups to deal "
            "out. Use fewer workers, or start a new run with more train.groups.",
        ),
        (
            config.feature_distance.weight and not config.feature_distance.classes,
            "feature_distance.classes is empty. Name a class, or set feature_distance.weight=0.",
        ),
        (
            config.feature_distance.weight and not config.model.pretrained,
            "The feature distance needs a pretrained encoder. Set feature_distance.weight=0.",
        ),
        (
            AUTO not in (data.crop, data.teacher_crop)
            and data.crop != data.teacher_crop
            and not config.strong_view.enabled,
            "data.teacher_crop differs from data.crop. That needs strong_view.enabled=true.",
        ),
        (
            train.compile and train.recompute,
            "train.compile chooses by itself what to compute again. Turn off train.recompute.",
        ),
        (config.prn.band[0] > config.prn.band[1], "prn.band must be [low, high]."),
        (
            config.strong_view.scale != AUTO
            and config.strong_view.scale[0] > config.strong_view.scale[1],
            "strong_view.scale must be [low, high].",
        ),
    ]
    refuse("These settings do not work together:", [text for broken, text in rules if broken])


def why_unused(config: Config, key: str) -> str | None:
    """What keeps `key` from acting under `config`, or None if it acts."""
    teacher, pseudo, prn = config.teacher, config.pseudo, config.prn
    recolours = not config.strong_view.enabled or config.mic.weight
    # (keys and sections, the switch they depend on, whether it lets them act)
    conditions = [
        ("teacher. pseudo. mix.", "teacher.enabled", teacher.enabled),
        ("teacher.momentum", "teacher.update", teacher.update == "ema"),
        ("teacher.gamma", "teacher.update", teacher.update != "ema"),
        ("teacher.interval", "teacher.update", teacher.update == "interval"),
        ("teacher.max_interval teacher.score", "teacher.update", teacher.update == "dtu"),
        ("pseudo.threshold", "pseudo.rule", pseudo.rule == "confidence"),
        ("pseudo.score_momentum", "pseudo.rule", pseudo.rule == "adaptive" or config.tcr.keep),
        ("pseudo.margins", "pseudo.ignore_margins", pseudo.ignore_margins),
        ("mix.classmix data.source data.max_class", "source.enabled", config.source.enabled),
        ("mix.jitter mix.blur", "strong_view.enabled", recolours),
        ("strong_view.", "strong_view.enabled", config.strong_view.enabled),
        ("prn. contrast.refined", "prn.enabled", prn.enabled),
        ("prn.replace_noisy", "prn.noise_mask", prn.noise_mask),
        ("fourier.", "fourier.enabled", config.fourier.enabled),
        ("rare_class.", "rare_class.enabled", config.rare_class.enabled),
        ("contrast.", "contrast.weight", config.contrast.weight),
        ("feature_distance.", "feature_distance.weight", config.feature_distance.weight),
        ("mic.", "mic.weight", config.mic.weight),
        ("tcr.", "tcr.keep", config.tcr.keep),
        ("model.dilations", "model.head", config.model.head in ("deeplabv2", AUTO)),
    ]
    for prefixes, switch, acts in conditions:
        if not acts and key != switch and key.startswith(tuple(prefixes.split())):
            section, name = switch.split(".")
            return f"{switch} is {str(getattr(getattr(config, section), name)).lower()}"
    return None
