"""How settings depend on one another."""

from raysegda.config.parts import needs, uses_target
from raysegda.config.schema import Config
from raysegda.config.types import AUTO
from raysegda.errors import refuse


def check_combination(config: Config) -> None:
    data, train, source = config.data, config.train, config.source.enabled
    located = data.benchmark and data.root
    remedy = "data.root=DIR" if data.benchmark else "{}=DIR"
    needs_teacher = [
        *needs(config, "teacher"),
        *["model.renormalise"] * (config.model.renormalise is True),
        *["teacher.is_result"] * config.teacher.is_result,
        *["source.enabled=false"] * (not source),
    ]
    needs_source = [*needs(config, "source"), *["mic.images=both"] * (config.mic.images == "both")]
    model = config.model
    keeps_distance = config.feature_distance.weight and not model.frozen_encoder
    rules = [
        (
            source and not (data.source or located),
            f"data.source is not set. Add {remedy.format('data.source')}.",
        ),
        (
            uses_target(config) and not (data.target or located),
            f"data.target is not set. Add {remedy.format('data.target')}.",
        ),
        (data.root and not data.benchmark, "data.root needs a benchmark preset. Add one."),
        (
            not source and not config.model.init,
            "Source-free training starts from a trained model. Add model.init=MODEL.",
        ),
        *(
            (not config.teacher.enabled, f"{key} needs a teacher. Set teacher.enabled=true.")
            for key in needs_teacher
        ),
        *(
            (
                not source,
                f"{key} needs source data. Turn it off, or set source.enabled=true.",
            )
            for key in needs_source
        ),
        (
            config.prn.enabled and config.pseudo.rule != "confidence",
            "PRN chooses its own pseudo-labels. Set pseudo.rule=confidence.",
        ),
        (
            config.dsu.probability and data.batch == 1,
            "DSU measures the spread across a batch. Set data.batch to 2 or more.",
        ),
        (
            train.groups != AUTO and train.groups < train.workers,
            f"train.workers is {train.workers}, but a step has only {train.groups} groups to deal "
            "out. Use fewer workers, or start a new run with more train.groups.",
        ),
        (
            keeps_distance and not config.feature_distance.classes,
            "feature_distance.classes is empty. Name a class, or set feature_distance.weight=0.",
        ),
        (
            keeps_distance and not config.model.pretrained,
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
        (
            model.frozen_encoder and model.head not in ("detail", AUTO),
            "A frozen encoder needs model.head=detail. Set that, or model.tune=all.",
        ),
        (
            model.hrda is True and (model.head == "detail" or model.frozen_encoder),
            "HRDA trains its encoder, and has its own detail scale. Set model.hrda=false, or "
            "model.head=mlp and model.tune=all.",
        ),
        (
            not source and config.source_steps,
            "Without a source there is nothing to learn before teacher.start. Set it to 0.",
        ),
        (config.prn.band[0] > config.prn.band[1], "prn.band must be [low, high]."),
        (
            config.strong_view.scale != AUTO
            and config.strong_view.scale[0] > config.strong_view.scale[1],
            "strong_view.scale must be [low, high].",
        ),
    ]
    refuse("These settings do not work together:", [text for broken, text in rules if broken])
