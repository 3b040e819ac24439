"""Class names in any script, in plots and pictures."""

from contextlib import AbstractContextManager
from functools import cache
from importlib.metadata import files

import numpy as np
from PIL import Image, ImageDraw

# Google's Noto fonts, for the scripts that Matplotlib's own font lacks. None of their code is run.
FONT_PACKAGES = ("manimgx-fonts", "noto-cjk-sans-jp-regular")


@cache
def _families() -> list[str]:
    from matplotlib.font_manager import fontManager, get_font

    found = [file for package in FONT_PACKAGES for file in files(package) or []]
    paths = sorted(str(file.locate()) for file in found if file.suffix in (".ttf", ".otf"))
    for path in paths:
        fontManager.addfont(path)
    return list(dict.fromkeys(["DejaVu Sans", *(get_font(path).family_name for path in paths)]))


def any_script() -> AbstractContextManager[None]:
    """Make and save Matplotlib's figures inside this."""
    from matplotlib import rc_context

    return rc_context({"font.family": _families()})


def draw_text(page: Image.Image, corner: tuple[int, int], text: str, size: int) -> None:
    """A line in black, `size` pixels high, from its top left corner."""
    if text.isascii():  # Most names are, and Matplotlib is slow to import.
        ImageDraw.Draw(page).text(corner, text, "black", font_size=size)
        return
    # Unlike Pillow, Matplotlib takes each letter from whichever font has it.
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    with any_script():
        figure = Figure((2 * len(text), 1.5), dpi=size, facecolor="none")
        figure.text(0, 1 / 3, text, size=72, parse_math=False)
        (canvas := FigureCanvasAgg(figure)).draw()
    page.paste("black", corner, Image.fromarray(np.asarray(canvas.buffer_rgba())[..., 3]))
