"""`predict` on videos."""

import cv2
import numpy as np
import pytest
from PIL import Image

from raysegda import api
from raysegda.data.dataset import Dataset
from raysegda.errors import InputError
from raysegda.inference.prediction import blended


@pytest.fixture
def frames(scenes):
    day = Dataset(scenes / "shards/day")
    return [day.image(row) for row in range(len(day))]


def write_video(path, frames, codec="FFV1"):
    """FFV1 loses nothing."""
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*codec), 12, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()
    return path


def test_each_frame_gets_its_mask_and_overlay(frames, source_run, scenes, tmp_path):
    video, out = write_video(tmp_path / "drive 100%d.mkv", frames), tmp_path / "out"
    model, photo = api.load_model(source_run.path), next((scenes / "val/images").iterdir())
    done = api.predict(source_run.path, [video, photo], out, overlays=True, confidence=True)
    names = [f"drive 100%d/{number:06}.png" for number in range(len(frames))]
    assert done.masks == [out / name for name in (f"{photo.stem}.png", *names)]
    assert done.videos == [out / "overlays/drive 100%d.mp4"]
    overlay = cv2.VideoCapture(done.videos[0])
    assert overlay.get(cv2.CAP_PROP_FPS) == 12
    for name, frame in zip(names, frames, strict=True):
        mask, confidence = model.segment_with_confidence(frame)
        assert np.array_equal(Image.open(out / name), mask)
        assert np.array_equal(Image.open(out / "confidence" / name), confidence)
        assert cv2.absdiff(overlay.read()[1][..., ::-1].copy(), blended(frame, mask)).mean() < 8
    assert not overlay.read()[0]


@pytest.mark.parametrize("name", ["clip/000007.png", "overlays/clip.mp4"])
def test_only_its_own_files_are_replaced(name, frames, source_run, tmp_path):
    video, out = write_video(tmp_path / "clip.mp4", frames, "mp4v"), tmp_path / "out"
    for _ in range(2):
        api.predict(source_run.path, video, out, overlays=True)
    (out / name).write_bytes(b"corrected")
    with pytest.raises(InputError, match="has changed since"):
        api.predict(source_run.path, video, out, overlays=True)
    assert (out / name).read_bytes() == b"corrected"


def test_bad_videos_are_named(frames, source_run, tmp_path, capsys):
    good = write_video(tmp_path / "good.avi", frames, "MJPG")
    whole = write_video(tmp_path / "good.mp4", frames, "mp4v").read_bytes()
    (headless := tmp_path / "headless.mp4").write_bytes(whole[: len(whole) // 2])
    (playlist := tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile good.avi\n")
    for message, videos in {
        "No frame of .*headless.mp4": [headless],
        "playlist.mp4 is no MP4": [playlist],
        "share the name good": [good, tmp_path / "good.mp4"],
    }.items():
        with pytest.raises(InputError, match=message):
            api.predict(source_run.path, videos, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (short := tmp_path / "short.avi").write_bytes(good.read_bytes()[: good.stat().st_size * 2 // 3])
    count = len(api.predict(source_run.path, short, tmp_path / "out").masks)
    assert f"ended after {count} of the 12 frames" in capsys.readouterr().err
