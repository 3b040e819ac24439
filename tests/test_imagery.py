"""Images of any depth and size: from files, through training, to masks."""

import base64
import csv
import io

import cv2
import numpy as np
import pytest
import rasterio
import tifffile
import torch
from helpers import EVERYTHING, experiment, learner_and_plan, take_steps, train_here
from PIL import Image
from rasterio import Affine
from rasterio.control import GroundControlPoint

from raysegda import api
from raysegda.data import images, intake, rows
from raysegda.data.bands import Bands
from raysegda.data.blending import segment_whole
from raysegda.data.intake import Intake
from raysegda.data.overview import overview
from raysegda.data.plan import SamplePlan
from raysegda.data.rasters import base, files, masks, opening, read_image
from raysegda.data.sources import SourceFile
from raysegda.errors import InputError
from raysegda.inference import video
from raysegda.inference.export import windows
from raysegda.inference.payloads import answers
from raysegda.runs.summary import summary

pytestmark = pytest.mark.filterwarnings("ignore:Dataset has no geotransform")

PLACE = {"crs": "EPSG:32616", "transform": Affine(0.5, 0, 733601, 0, -0.5, 3725139)}
NAMES = "blue", "green", "red", "nir", "swir"


def noise(shape, dtype, seed=0):
    return (
        np.random.default_rng(seed)
        .uniform(1, 250 if dtype == "uint8" else 9000, shape)
        .astype(dtype)
    )


def geotiff(path, pixels, names=None, **options):
    pixels = np.atleast_3d(pixels)
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, count = pixels.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **PLACE | options
    ) as file:
        file.write(pixels.transpose(2, 0, 1))
        file.descriptions = names or [None] * count
    return path


def field(seed, shape=(64, 64)):
    """Five bands, of which only the fourth shows the water."""
    rng = np.random.default_rng(seed)
    blobs = cv2.resize(rng.random([side // 16 + 1 for side in shape]), shape[::-1], interpolation=2)
    pixels = rng.normal(2000, 200, (*shape, 5))
    pixels[..., 3] -= 1200 * (blobs > 0.5)
    return pixels.astype(np.uint16), (blobs > 0.5).astype(np.uint8)


def prepared(root, pairs, names=None, tiff=None, **options):
    for number, (pixels, mask) in enumerate(pairs):
        geotiff(root / f"src/images/{number}.tif", pixels, names, **tiff or {})
        geotiff(root / f"src/labels/{number}.tif", mask)
    (root / "src/classes.txt").write_text("land\nwater\n")
    return api.prepare("folder", root / "src", root / "out", **options)[""]


@pytest.fixture(scope="module")
def fields(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("fields"), map(field, range(6)), NAMES)


def on(settings, source, target=None, val=None):
    located = {"data.source": source, "data.target": target, "data.val": val}
    return settings | {key: dataset and dataset.location for key, dataset in located.items()}


@pytest.fixture(scope="module")
def model(frozen, fields, tmp_path_factory):
    settings = on(frozen, fields) | {"train.steps": 40, "data.crop": 32}
    return train_here(tmp_path_factory.mktemp("model"), "source-only", settings).path


@pytest.mark.parametrize("seed", range(24))
def test_any_tiff_is_read_as_it_was_written(seed, tmp_path):
    rng = np.random.default_rng(seed)
    dtype = ["uint8", "uint16", "int16", "float32", "float64", "int32"][seed % 6]
    pixels = noise((*rng.integers(17, 70, 2), rng.integers(1, 17)), dtype, seed)
    options = {
        "compress": rng.choice(["none", "lzw", "deflate", "zstd", "packbits"]),
        "interleave": rng.choice(["pixel", "band"]),
        "endianness": rng.choice(["little", "big"]),
        "bigtiff": rng.choice(["yes", "no"]),
    } | ({"tiled": True, "blockxsize": 16, "blockysize": 32} if seed % 5 < 2 else {})
    found = read_image(SourceFile.at(geotiff(tmp_path / "a #1?.tif", pixels, **options)))
    assert found.dtype == dtype
    assert np.array_equal(found, pixels.repeat(3, 2) if pixels[0, 0].nbytes == 1 else pixels)


def test_other_writers_deep_files_keep_every_band_and_bit(tmp_path):
    grey, colour, many = (noise((40, 50, count), "uint16") for count in (1, 3, 12))
    cases = {"grey.png": grey, "grey.pgm": grey, "rgb.png": colour, "rgb.ppm": colour}
    for name, pixels in cases.items():
        cv2.imwrite(str(tmp_path / name), pixels[..., ::-1])
    planes = many.transpose(2, 0, 1)
    tifffile.imwrite(tmp_path / "as-it-is.tif", many)
    tifffile.imwrite(tmp_path / "pages.tif", planes)
    tifffile.imwrite(tmp_path / "imagej.tif", planes, imagej=True, metadata={"axes": "CYX"})
    tifffile.imwrite(tmp_path / "a.ome.tif", planes, metadata={"axes": "CYX"}, compression="zlib")
    cases |= dict.fromkeys(["as-it-is.tif", "pages.tif", "imagej.tif", "a.ome.tif"], many)
    # Its writer tags the fourth band as alpha.
    tifffile.imwrite(tmp_path / "infrared.tif", infrared := noise((40, 50, 4), "uint8"))
    for name, pixels in (cases | {"infrared.tif": infrared}).items():
        assert np.array_equal(read_image(SourceFile.at(tmp_path / name)), pixels), name


def test_unusable_images_are_refused_with_their_cause(tmp_path):
    geotiff(tmp_path / "17 bands.tif", noise((8, 8, 17), "uint16"))
    tifffile.imwrite(tmp_path / "complex numbers.tif", np.ones((8, 8), np.complex64))
    slices = noise((5, 8, 8), "uint16")
    tifffile.imwrite(tmp_path / "5 pages.tif", slices, imagej=True, metadata={"axes": "ZYX"})
    tifffile.imwrite(tmp_path / "turned.tif", slices[0], extratags=[(274, "H", 1, 6)])
    cut = geotiff(tmp_path / "damaged.tif", noise((90, 90, 2), "uint16"), compress="lzw")
    cut.write_bytes(cut.read_bytes()[:9000])
    (tmp_path / "not a PNG.tif").write_text('<VRTDataset rasterXSize="8" rasterYSize="8"/>')
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=path.stem):
            read_image(SourceFile.at(path), "It")


@pytest.mark.parametrize("way", ["declared", "nan", "undeclared", "option", "alpha"])
def test_no_data_is_void_and_stays_out_of_the_statistics(way, tmp_path):
    pixels, mask = field(0)
    pixels = pixels.astype(np.float32)
    pixels[:20] = {"nan": np.nan, "undeclared": -9999}.get(way, 7)
    if way == "alpha":
        pixels = np.dstack([pixels[..., :3], 65535 * (pixels[..., 0] != 7)]).astype(np.uint16)
    tiff = {"declared": {"nodata": 7}, "alpha": {"photometric": "rgb", "alpha": "yes"}}.get(way)
    dataset = prepared(tmp_path, [(pixels, mask)], tiff=tiff, nodata=7 if way == "option" else None)
    assert (dataset.label(0)[:20] == 255).all()
    assert np.array_equal(dataset.label(0)[20:], mask[20:])
    bands = dataset.manifest.bands
    expected = np.percentile(pixels[20:, :, : bands.count], [0.5, 99.5], (0, 1))
    np.testing.assert_allclose([bands.low, bands.high], expected, atol=80)
    assert not Intake.of(bands).scaled(dataset.image(0))[:20].any()
    assert "No data in about 3" in "\n".join(overview(dataset).lines)


def test_masks_of_gis_programs(tmp_path):
    pixels, mask = field(0)
    dataset = prepared(tmp_path / "a", [(pixels, np.where(mask, 1.0, np.nan))])
    assert np.array_equal(dataset.label(0), np.where(mask, 1, 255))
    geotiff(tmp_path / "a/src/labels/0.tif", mask.astype(np.int16), nodata=0)
    again = api.prepare("folder", tmp_path / "a/src", tmp_path / "b")[""]
    assert np.array_equal(again.label(0), mask)


def test_scaling_is_linear_in_the_range_and_loses_no_bit_outside():
    own = Intake.of(Bands(count=1, dtype="uint16", names=("",), low=(1000,), high=(3000,)))
    values = own.scaled(np.arange(2**16, dtype=np.uint16).reshape(256, 256, 1))[..., 2].ravel()
    assert (np.diff(values) > 0).all()
    expected = [-np.log(1.5), 0, 0.25, 1, 1 + np.log(3)]
    np.testing.assert_allclose(values[[0, 1000, 1500, 3000, 7000]], expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_blending_is_a_weighted_mean_of_the_windows(seed):
    rng = np.random.default_rng(seed)
    (height, width), window = rng.integers(1, 200, 2), tuple(rng.integers(32, 70, 2).tolist())
    places, seen = np.moveaxis(np.mgrid[:height, :width], 0, 2), []

    def probabilities(piece):
        assert piece.shape[:2] == (min(window[1], height), min(window[0], width))
        seen.append((piece[0, 0], rng.dirichlet([1] * 3, piece.shape[:2]).transpose(2, 0, 1)))
        return seen[-1][1].astype(np.float32)

    mask, confidence = segment_whole(probabilities, places, window)

    def weights(starts, length, side):
        """Ramps over the last eighth of each window, and nothing of the next before that."""
        overlap, centres = round(side / 8), np.arange(length) + 0.5
        risen = [((centres - start - side + overlap) / overlap).clip(0, 1) for start in starts[:-1]]
        return dict(
            zip(starts, -np.diff([np.ones(length), *risen, np.zeros(length)], axis=0), strict=True)
        )

    down, across = (
        weights(sorted({corner[axis] for corner, _ in seen}), length, window[1 - axis])
        for axis, length in enumerate((height, width))
    )
    total = np.zeros((3, height, width))
    for (top, left), piece in seen:
        placed = np.zeros_like(total)
        placed[:, top : top + window[1], left : left + window[0]] = piece
        total += placed * np.outer(down[top], across[left])
    np.testing.assert_allclose(total.sum(0), 1, atol=1e-6)
    np.testing.assert_allclose(np.take_along_axis(total, mask[None], 0)[0], total.max(0), atol=1e-6)
    np.testing.assert_allclose(confidence, 255 * total.max(0), atol=0.51)


@pytest.fixture
def small_limits(monkeypatch):
    """So that an image of 150×200 counts as one that cannot be held."""
    for module in (images, intake, base, files, masks, opening, video, windows):
        monkeypatch.setattr(module, "MAX_PIXELS", 100**2)
    for module in (base, rows):
        monkeypatch.setattr(module, "LARGE_MAP_PIXELS", 100**2)
    monkeypatch.setattr(files, "HELD_BYTES", 1000)
    monkeypatch.setattr(base, "CHUNK_BYTES", 100_000)
    monkeypatch.setattr(rows, "TILE", 64)


def test_a_large_image_becomes_tiles_that_lie_where_it_does(small_limits, frozen, tmp_path):
    pixels, mask = field(0, (150, 200))
    pixels[:60, :110] = 0
    geotiff(tmp_path / "src/scene.tif", pixels, NAMES, nodata=0)
    geotiff(tmp_path / "src/scene_mask.tif", 255 * mask)
    (tmp_path / "src/classes.txt").write_text("land\nwater\n")
    dataset = api.prepare("folder", tmp_path / "src", tmp_path / "out")[""]
    assert len(dataset) == 3 * 4 - 2
    found, labels = np.zeros_like(pixels), np.full_like(mask, 255)
    for row in range(len(dataset)):
        with rasterio.MemoryFile(dataset.cell(row, "image")) as memory, memory.open() as tile:
            top, left = (
                round(2 * (3725139 - tile.bounds.top)),
                round(2 * (tile.bounds.left - 733601)),
            )
            assert (tile.crs, tile.descriptions) == (PLACE["crs"], NAMES)
        window = slice(top, top + 50), slice(left, left + 50)
        found[window], labels[window] = dataset.image(row), dataset.label(row)
    assert np.array_equal(found, pixels)
    assert np.array_equal(labels, np.where(pixels.any(2), mask, 255))
    assert (
        api.prepare("folder", tmp_path / "src", tmp_path / "out")[""].manifest == dataset.manifest
    )
    unsized = {key: value for key, value in on(frozen, dataset).items() if "_size" not in key}
    assert experiment("source-only", unsized).config.data.source_size is None


def test_a_large_png_is_cut_and_predicted_too(small_limits, source_run, tmp_path):
    pixels = noise((150, 200, 3), "uint8")
    (tmp_path / "src").mkdir()
    Image.fromarray(pixels).save(tmp_path / "src/a.png")
    dataset = api.prepare("folder", tmp_path / "src", tmp_path / "out")[""]
    assert np.array_equal(dataset.image(5), pixels[50:100, 50:100])
    (mask,) = api.predict(source_run.path, tmp_path / "src", tmp_path / "masks").masks
    assert np.array_equal(tifffile.imread(mask), api.load_model(source_run.path).segment(pixels))


def test_a_large_photo_is_not_read_upside_down(small_limits, tmp_path):
    (exif := Image.Exif())[274] = 3
    (tmp_path / "src").mkdir()
    Image.fromarray(noise((150, 200, 3), "uint8")).save(tmp_path / "src/a.jpg", exif=exif)
    with pytest.raises(InputError, match="stored turned"):
        api.prepare("folder", tmp_path / "src", tmp_path / "out")


@pytest.mark.parametrize("encoder", ["frozen", "trained"])
def test_further_bands_add_to_the_encoder(encoder, tiny, frozen, fields, model, tmp_path):
    def score(name, own):
        settings = on(frozen if encoder == "frozen" else tiny, fields)
        settings |= {"train.steps": 40, "data.crop": 32} | own
        return api.evaluate(train_here(tmp_path / name, "source-only", settings).path, unseen).miou

    unseen = prepared(tmp_path, map(field, range(10, 14)), NAMES).location
    everything = api.evaluate(model, unseen).miou if encoder == "frozen" else score("all", {})
    assert everything > 75 > 55 > score("rgb", {"model.bands": [3, 2, 1]})


def test_every_part_takes_further_bands(tiny, frozen, fields):
    presets, settings = EVERYTHING
    settings = settings | {"fourier.enabled": True, "source.strong_colour": True}
    settings |= {"source.greyscale": 0.5, "source.scale": [0.7, 1.2], "feature_distance.weight": 1}
    for names, own in ((presets, tiny | settings), ("prn mic", frozen | {"tcr.keep": 0.5})):
        learner, plan = learner_and_plan(names, on(own, fields, fields))
        for values in take_steps(learner, plan, 3):
            assert all(torch.isfinite(value).all() for value in values.values())
        assert learner.student.spectral.classifier.weight.any()


def test_two_sensors_are_matched_by_name_and_each_scaled_by_itself(frozen, fields, tmp_path):
    other = [(p[..., [3, 2, 1, 0]] / np.float32(1e4), m) for p, m in map(field, range(6))]
    target = prepared(tmp_path / "named", other, ["NIR", "Red", "Green", "Blue"])
    resolved = experiment("self-training", on(frozen, fields, target))
    assert resolved.config.model.bands == [2, 3, 4, 1]
    assert "bands 3, 2, 1 as red, green and blue; added to them: 4; left out: 5" in str(
        summary(resolved)
    )
    plan = SamplePlan(resolved.config)
    np.testing.assert_allclose(plan.source.image(1), plan.target.image(1), atol=1e-5)

    unnamed = prepared(tmp_path / "unnamed", other)
    with pytest.raises(InputError, match=r"data\.source has 5 bands of uint16.*data\.source_bands"):
        experiment("self-training", on(frozen, fields, unnamed))
    given = {"model.bands": [2, 3, 4, 1], "data.source_bands": [3, 2, 1, 4]}
    plan = SamplePlan(experiment("self-training", on(frozen, fields, unnamed) | given).config)
    np.testing.assert_allclose(plan.source.image(1), plan.target.image(1), atol=1e-5)


def test_scaling_as_the_source_keeps_a_difference_in_brightness(frozen, fields, tmp_path):
    target = prepared(tmp_path, [(p + 500, m) for p, m in map(field, range(6))], NAMES)
    for scaling, gap in (("own", 0), ("source", 500 / 1030)):
        settings = on(frozen, fields, target) | {"data.scaling": scaling}
        plan = SamplePlan(experiment("self-training", settings).config)
        found = np.median(plan.target.image(0)[..., 0] - plan.source.image(0)[..., 0])
        assert found == pytest.approx(gap, abs=0.03)


def test_sources_of_8_and_16_bits_share_a_batch(frozen, tmp_path):
    pairs = list(map(field, range(2)))
    deep = prepared(tmp_path / "deep", [(p[..., 3], m) for p, m in pairs])
    usual = prepared(tmp_path / "usual", [(np.uint8(p[..., 3] // 12), m) for p, m in pairs])
    settings = on(frozen, usual, deep) | {"data.source": [usual.location, deep.location]}
    batch = SamplePlan(experiment("self-training", settings).config).batch(0, [0])
    for crops in (batch["source"], batch["target"]):
        assert crops.shape[-1] == 3
        assert ((crops.mean((1, 2, 3)) > 0.2) & (crops.mean((1, 2, 3)) < 0.8)).all()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_map_gives_a_georeferenced_mask(streamed, model, request, tmp_path):
    pixels, truth = field(20, (150, 200))
    pixels[:70, :90] = 0
    geotiff(tmp_path / "in/scene.tif", pixels, NAMES, nodata=0)
    if streamed:
        request.getfixturevalue("small_limits")
    out = tmp_path / "out"
    done = api.predict(model, tmp_path / "in", out, overlays=True, confidence=True)
    assert done.masks == [out / "scene.tif"]
    expected, sure = api.load_model(model).segment_with_confidence(np.ma.masked_equal(pixels, 0))
    has_data = pixels.any(2)
    assert (expected == truth)[has_data].mean() > 0.9
    for name, values, nodata in (("", expected, 255), ("confidence", sure, 0)):
        with rasterio.open(out / name / "scene.tif") as file:
            assert {"crs": file.crs, "transform": file.transform} == PLACE
            assert np.array_equal(file.read(1), np.where(has_data, values, nodata))
    assert Image.open(out / "overlays/scene.jpg").size == (200, 150)
    assert list(csv.reader((out / "legend.csv").read_text().splitlines()))[-1][:2] == [
        "255",
        "no data",
    ]
    assert not list(out.rglob("*.xml"))


def test_the_served_model_takes_bands_as_an_array_or_as_a_file(model, tmp_path):
    pixels, loaded = field(21)[0], api.load_model(model)
    assert np.array_equal(answers(loaded, [pixels.tolist()], False)[0], loaded.segment(pixels))
    pixels[:9] = 0
    file = geotiff(tmp_path / "in/a.tif", pixels, nodata=0)
    expected = tifffile.imread(api.predict(model, file, tmp_path / "out").masks[0])
    assert (expected[:9] == 255).all()
    (answer,) = answers(loaded, [base64.b64encode(file.read_bytes()).decode()], False)
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(answer["mask"]))), expected)
    with pytest.raises(InputError, match="N×H×W×5 images as uint16"):
        answers(loaded, [pixels[..., :3].tolist()], False)


def test_other_georeferences_are_kept_and_an_rgb_map_keeps_its_png(source_run, tmp_path):
    pixels = noise((96, 128, 3), "uint8")
    points = [GroundControlPoint(y, x, 10 + x, 50 - y) for y, x in ((0, 0), (0, 9), (9, 0))]
    geotiff(tmp_path / "in/points.tif", pixels, transform=None, gcps=points)
    Image.fromarray(pixels).save(tmp_path / "in/world.png")
    (tmp_path / "in/world.pgw").write_text("2\n0\n0\n-2\n101\n199\n")
    api.predict(source_run.path, tmp_path / "in", out := tmp_path / "out")
    with rasterio.open(out / "points.tif") as first, rasterio.open(out / "world.tif") as second:
        assert [(p.x, p.y) for p in first.gcps[0]] == [(p.x, p.y) for p in points]
        assert second.transform == Affine(2, 0, 100, 0, -2, 200)
        assert np.array_equal(first.read(1), Image.open(out / "world.png"))


def test_files_with_other_bands_or_units_than_the_models(model, tmp_path, capsys):
    def predicted(name, pixels, names=None, **options):
        file = geotiff(tmp_path / f"in/{name}.tif", pixels, names)
        return tifffile.imread(api.predict(model, file, tmp_path / "out", **options).masks[0])

    pixels, truth = field(30)
    expected, more = predicted("same", pixels), np.dstack([pixels[..., ::-1], pixels[..., 0]])
    assert not capsys.readouterr().err
    assert np.array_equal(predicted("named", more, [*NAMES[::-1], "pan"]), expected)
    assert "leaves out these bands of 6 bands of uint16: 6" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"has 6 bands of uint16.*bands 3,2,1,4,5 of 5.*--bands"):
        predicted("more", more)
    assert np.array_equal(predicted("more", more, bands=[3, 4, 5, 2, 1]), expected)
    with pytest.raises(InputError, match=r"5 bands of float32.*--rescale"):
        predicted("floats", pixels / np.float32(1e4))
    assert (predicted("floats", pixels / np.float32(1e4), rescale=True) == truth).mean() > 0.9
    predicted("bright", pixels * 16)
    assert "add --rescale" in capsys.readouterr().err
    with pytest.raises(InputError, match="H×W×5 array of uint16"):
        api.load_model(model).segment(pixels[..., :3])


def test_a_maskless_copy_of_a_labelled_image_is_left_out(tmp_path):
    for folder, numbers in (("train", (0, 1, 2)), ("val", (2,))):
        for number in numbers:
            geotiff(tmp_path / f"src/{folder}_images/{number}.tif", field(number)[0])
            if number < 2 or folder == "val":
                geotiff(tmp_path / f"src/{folder}_masks/{number}.tif", field(number)[1])
    (tmp_path / "src/classes.txt").write_text("land\nwater\n")
    splits = api.prepare("folder", tmp_path / "src", tmp_path / "out")
    assert splits["train"].index["name"].to_pylist() == ["0", "1"]
    assert "copies of labelled ones elsewhere: 2.tif" in "\n".join(overview(splits["train"]).lines)
    geotiff(tmp_path / "src/train_images/2.tif", field(3)[0])
    with pytest.raises(InputError, match=r"2\.tif has no mask"):
        api.prepare("folder", tmp_path / "src", tmp_path / "other")
