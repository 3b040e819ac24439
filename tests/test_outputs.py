"""No file that raysegda did not write is replaced."""

import numpy as np
import pytest

from raysegda.errors import InputError
from raysegda.storage.outputs import Outputs

NAMES = ["a.png", "deep/a.png", "with space\n.csv", "道路.png", "\udcff.png"]


@pytest.mark.parametrize("seed", range(5))
def test_a_file_is_replaced_only_if_raysegda_wrote_its_content_there(seed, tmp_path):
    rng, ours = np.random.default_rng(seed), set()
    for _ in range(80):
        name, content = NAMES[rng.integers(len(NAMES))], bytes([rng.integers(6)])
        path = tmp_path / name
        before = path.read_bytes() if path.exists() else None
        if rng.random() < 0.25:
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        elif before is None or (name, before) in ours:
            Outputs(tmp_path).write(name, content, durable=False)
            ours.add((name, content))
            assert path.read_bytes() == content
        else:
            with pytest.raises(InputError, match="would be overwritten"):
                Outputs(tmp_path).write(name, content, durable=False)
            assert path.read_bytes() == before
            path.unlink()


def test_folders_links_and_files_in_the_way_are_named(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("nowhere")
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"(?s)another --plot.*file is a file.*folder is.*link is"):
        Outputs(tmp_path, "--plot").check(["folder", "link", "file/a.png", "free"])


def test_outputs_stay_known_when_their_folder_moves(tmp_path):
    Outputs(tmp_path / "here").write("a", "first")
    Outputs((tmp_path / "here").rename(tmp_path / "there")).write("a", "second")
    assert (tmp_path / "there/a").read_text() == "second"
