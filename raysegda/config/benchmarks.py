"""What the papers fix for each benchmark. Nothing else in the package assumes Cityscapes."""

from dataclasses import dataclass, replace

Box = tuple[int, int]

CITYSCAPES_CLASSES = [
    *("road", "sidewalk", "building", "wall", "fence", "pole", "traffic light", "traffic sign"),
    *("vegetation", "terrain", "sky", "person", "rider", "car", "truck", "bus", "train"),
    *("motorcycle", "bicycle"),
]
NOT_IN_SYNTHIA = ("terrain", "truck", "train")
# The means that SYNTHIA papers report, by the classes that they leave out.
SYNTHIA_MEANS = {
    "synthia16": NOT_IN_SYNTHIA,
    "synthia13": (*NOT_IN_SYNTHIA, "wall", "fence", "pole"),
}
THINGS = [*CITYSCAPES_CLASSES[6:8], *CITYSCAPES_CLASSES[11:]]
RARE_CLASS_PIXELS = 3000
COMPANIONS = [["rider", "motorcycle", "bicycle"], ["pole", "traffic light", "traffic sign"]]
PASTED = (*COMPANIONS[0], *COMPANIONS[1])

# Top, bottom, left and right, as shares: the bonnet, and what rectification leaves at the edges.
MARGINS = [15 / 512, 120 / 512, 0.0, 0.0]
HRDA_MARGINS = [30 / 1024, 240 / 1024, 30 / 2048, 30 / 2048]


@dataclass(frozen=True)
class SourceRecipe:
    """How DT-ST's authors train their source model."""

    crop: Box = (1280, 704)
    batch: int = 4
    scale: tuple[float, float] = (1.0, 1.0)
    greyscale: float = 0.1


@dataclass(frozen=True)
class Benchmark:
    """Datasets are relative to data.root. HRDA doubles the two frame sizes."""

    source: str
    target: str
    val: str
    source_size: Box
    target_size: Box
    # DT-ST's teacher view, student crop, range of scales and pasted classes.
    whole_size: Box
    strong_crop: Box
    strong_scale: tuple[float, float] = (0.75, 1.25)
    pasted: tuple[str, ...] = ("fence", "train", *PASTED)
    source_recipe: SourceRecipe = SourceRecipe()
    unscored: tuple[str, ...] = ()
    margins: bool = True
    hrda_margins: bool = False
    adverse: bool = False  # MIC then masks a source and a target crop, and keeps their colours


_GTA = Benchmark(
    *("gta", "cityscapes/train", "cityscapes/val"),
    source_size=(1280, 720),
    target_size=(1024, 512),
    whole_size=(1536, 768),
    strong_crop=(1024, 512),
    hrda_margins=True,
)
_DARK_ZURICH = Benchmark(
    *("cityscapes/train", "darkzurich/train", "darkzurich/val"),
    source_size=(1024, 512),
    target_size=(960, 540),
    whole_size=(960, 540),
    strong_crop=(960, 480),
    adverse=True,
)

BENCHMARKS = {
    "gta-cityscapes": _GTA,
    "synthia-cityscapes": replace(
        _GTA,
        source="synthia",
        source_size=(1280, 760),
        whole_size=(1280, 640),
        strong_crop=(960, 480),
        strong_scale=(0.75, 1.75),
        pasted=("wall", *PASTED),
        source_recipe=SourceRecipe((960, 512), 8, (0.75, 1.25)),
        unscored=NOT_IN_SYNTHIA,
    ),
    "cityscapes-darkzurich": _DARK_ZURICH,
    "cityscapes-acdc": replace(_DARK_ZURICH, target="acdc/train", val="acdc/val"),
    "gta-cdriving": Benchmark(
        *("gta", "cdriving/train", "cdriving/val"),
        source_size=(1280, 720),
        target_size=(960, 540),
        whole_size=(960, 540),
        strong_crop=(960, 480),
        margins=False,
    ),
}
