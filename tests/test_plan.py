import numpy as np
import pytest
from helpers import experiment
from PIL import Image

from raysegda import api
from raysegda.config.schema import RareClassSettings
from raysegda.data.images import fitted_size
from raysegda.data.plan import SamplePlan
from raysegda.data.sampling import RareClassSampler


def plan_for(settings):
    return SamplePlan(experiment("prn", settings).config)


def test_a_step_needs_no_history_and_groups_can_be_dealt_out(tiny):
    walked = plan_for(tiny)
    whole = [walked.batch(step, [0, 1, 2]) for step in range(4)]
    parts = [plan_for(tiny).batch(3, [group]) for group in range(3)]
    for key, crops in whole[3].items():
        assert np.array_equal(crops, np.concatenate([part[key] for part in parts]))
    assert len({crop.tobytes() for batch in whole for crop in batch["source"]}) == 24
    other_seed = plan_for(tiny | {"seed": 1}).batch(3, [0])
    assert not np.array_equal(other_seed["target"], parts[0]["target"])


@pytest.mark.parametrize("crop", [32, 96, [128, 32]])
def test_labels_stay_aligned_with_images_through_crop_flip_and_padding(tiny, tmp_path, crop):
    mask = np.random.default_rng(0).integers(2, size=(50, 70), dtype=np.uint8)
    for kind, pixels in {"images": mask * 255, "labels": mask}.items():
        (tmp_path / kind).mkdir()
        Image.fromarray(pixels).save(tmp_path / kind / "a.png")
    (tmp_path / "classes").write_text("dark\nlight")
    api.prepare("folder", tmp_path, tmp_path / "out", tmp_path / "classes")
    data = {"data.source": tmp_path / "out", "data.val": None, "data.crop": crop}
    batch = plan_for(tiny | data).batch(0, range(4))
    brightness = batch["source"][..., 0]
    assert np.array_equal(
        batch["source_label"], np.select([brightness == 0, brightness == 255], [0, 1], 255)
    )


def test_rare_class_sampling_follows_daformers_formula():
    counts = np.array([[900, 100, 0, 0], [800, 0, 30, 0], [700, 200, 5, 3]])
    settings = RareClassSettings(temperature=0.2, uniform_share=0.0, min_pixels=10)
    weights = np.exp((1 - counts.sum(0) / counts.sum()) / 0.2)[:3]
    sampler, rng = RareClassSampler(counts, settings), np.random.default_rng(0)
    draws = np.array([sampler.draw(rng) for _ in range(4000)])
    assert np.bincount(draws[:, 1]) / 4000 == pytest.approx(weights / weights.sum(), abs=0.02)
    assert (counts[draws[:, 0], draws[:, 1]] > 10).all()


def test_images_without_a_rare_class_are_still_seen_by_default(tiny):
    settings = experiment("prn", tiny).config.rare_class
    sampler = RareClassSampler(np.array([[1000, 0], [900, 100]]), settings)
    rng = np.random.default_rng(0)
    assert {sampler.draw(rng)[0] for _ in range(200)} == {0, 1}


def test_rare_class_crops_show_more_of_the_rarest_class(tiny):
    def share(enabled):
        plan = plan_for(tiny | {"rare_class.enabled": enabled, "data.crop": 32})
        return (plan.batch(0, range(40))["source_label"] == 6).mean()

    assert share(True) > 1.5 * share(False)


def test_frame_sizes_are_the_reference_recipes():
    assert fitted_size(1914, 1052, (1280, 720)) == (1280, 704)
    assert fitted_size(1052, 1914, (1280, 720)) == (704, 1280)
    assert fitted_size(2048, 1024, (1024, 512)) == (1024, 512)
