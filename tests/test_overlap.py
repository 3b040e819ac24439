import cv2
import numpy as np
from downloads import save
from PIL import Image

from raysegda import api
from raysegda.data.overlap import shared_images


def scene(seed):
    coarse = np.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=np.uint8)
    return cv2.resize(coarse, (128, 96), interpolation=cv2.INTER_CUBIC)


def grain(seed):
    return np.random.default_rng(seed).integers(120, 136, (96, 128, 3), np.uint8)


def prepared(folder, images):
    for name, image in images.items():
        save(folder / "src" / name, image)
    return api.prepare("folder", folder / "src", folder / "out")[""]


def test_copies_are_found_by_content_and_neighbouring_frames_are_not(tmp_path, monkeypatch):
    moved = scene(3)
    moved[40:46, 60:66] = 255 - moved[40:46, 60:66] // 4
    source = {f"{k}.png": scene(k) for k in range(5)} | {"plain.png": grain(0)}
    val = {
        "lossless.bmp": scene(0),
        "lossy.jpg": scene(1),
        "smaller.png": Image.fromarray(scene(2)).resize((96, 72)),
        "next frame.png": moved,
        "panned.png": np.roll(scene(4), 1, axis=1),
        "other plain.png": grain(1),
        "0.png": scene(9),
    }
    source, val = prepared(tmp_path / "a", source), prepared(tmp_path / "b", val)
    assert shared_images(val, source) == ["lossless", "lossy", "smaller"]
    assert shared_images(source, val) == ["0", "1", "2"]
    assert len(shared_images(val, val)) == len(val)
    monkeypatch.setattr(val, "cell", None)
    assert shared_images(val, source) == ["lossless", "lossy", "smaller"]
