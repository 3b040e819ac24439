"""How settings depend on one another."""

from operator import attrgetter

from raysegda.config.parts import needs, uses_target
from raysegda.config.schema import Config
from raysegda.config.types import AUTO
from raysegda.errors import refuse

RANGES = ("prn.band", "strong_view.scale", "source.scale")


def check_combination(config: Config) -> None:
    data, train, source = config.data, config.train, config.source.enabled
    located = data.benchmark and data.root
    remedy = "data.root=DIR" if data.benchmark else "{}=DIR"
    needs_teacher = [
        *needs(config, "teacher"),
        *["model.renormalise"] * (config.model.renormalise is True),
        *["teacher.is_result"] * config.teacher.is_result,
        *["source.enabled=false"] * (not config.supervised),
    ]
    needs_source = [*needs(config, "source"), *["mic.images=both"] * (config.mic.images == "both")]
    model = config.model
    keeps_distance = config.feature_distance.weight and not model.frozen_encoder
    ranges = {key: attrgetter(key)(config) for key in RANGES}
    teacher, fixed = config.teacher, config.teacher.update == "fixed"
    needs_copy = {
        "prn.enabled": config.prn.enabled,
        "tcr.keep": config.tcr.keep,
        "pseudo.floor": config.pseudo.floor not in (0, AUTO),
        "pseudo.rule=adaptive": config.pseudo.rule == "adaptive",
        "pseudo.negative_weight": config.pseudo.negative_weight,
        "strong_view.enabled": config.strong_view.enabled,
        "teacher.is_result": teacher.is_result,
    }
    rules = [
        (
            source and not (data.source or data.labelled or located),
            f"data.source is not set. Add {remedy.format('data.source')}.",
        ),
        (
            uses_target(config) and not (data.target or located),
            f"data.target is not set. Add {remedy.format('data.target')}.",
        ),
        (
            data.source_weights is not None and len(data.source_weights) != len(data.sources),
            "data.source_weights must have one weight for each dataset in data.source.",
        ),
        (data.root and not data.benchmark, "data.root needs a benchmark preset. Add one."),
        (
            not (source or model.init or fixed),
            "Source-free training starts from a trained model. Add model.init=MODEL.",
        ),
        (
            model.head == "own" and not model.init,
            "model.head=own is for another library's network. Add model.init=MODEL.",
        ),
        (fixed and not teacher.model, "A fixed teacher needs its model. Add teacher.model=MODEL."),
        (teacher.model and not fixed, "teacher.model needs teacher.update=fixed. Set that."),
        *(
            (fixed and on, f"{key} needs a teacher that follows the student. Turn it off.")
            for key, on in needs_copy.items()
        ),
        *(
            (not config.teacher.enabled, f"{key} needs a teacher. Set teacher.enabled=true.")
            for key in needs_teacher
        ),
        *(
            (
                not config.supervised,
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
            not config.supervised and config.source_steps,
            "Without a source there is nothing to learn before teacher.start. Set it to 0.",
        ),
        *(
            (pair != AUTO and pair[0] > pair[1], f"{key} must be [low, high].")
            for key, pair in ranges.items()
        ),
        (
            model.frozen_encoder and config.source.scale not in (AUTO, (1, 1)),
            "source.scale cannot act on a frozen encoder. Leave it out, or set model.tune=late.",
        ),
    ]
    refuse("These settings do not work together:", [text for broken, text in rules if broken])
