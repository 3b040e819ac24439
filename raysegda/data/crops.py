"""Where a crop lies in its frame."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from raysegda.data.images import Box
from raysegda.data.tokens import grid_of


@dataclass(frozen=True)
class Window:
    top: int
    left: int
    size: Box

    @classmethod
    def draw(cls, frame: np.ndarray, size: Box, rng: np.random.Generator) -> "Window":
        top = rng.integers(max(frame.shape[0] - size[1], 0) + 1)
        left = rng.integers(max(frame.shape[1] - size[0], 0) + 1)
        return cls(int(top), int(left), size)

    @classmethod
    def around(
        cls, frame: np.ndarray, size: Box, pixel: np.ndarray, rng: np.random.Generator
    ) -> "Window":
        """With `pixel`, a row and a column, somewhere in its inner three quarters."""
        sides = np.array(size[::-1])
        corner = pixel - rng.integers(sides // 8, sides - sides // 8)
        top, left = corner.clip(0, np.maximum(frame.shape[:2] - sides, 0)).tolist()
        return cls(top, left, size)

    def on_grid(self, frame: np.ndarray, cell: float) -> "Window":
        """Moved to the nearest whole cell, so that its tokens need no blending."""
        sides = np.array(frame.shape[:2])
        pitch = sides / grid_of(frame.shape[:2], cell)
        corner = (pitch * np.round((self.top, self.left) / pitch)).round().astype(int)
        top, left = corner.clip(0, np.maximum(sides - self.size[::-1], 0)).tolist()
        return Window(top, left, self.size)

    def view(self, frame: np.ndarray) -> np.ndarray:
        return frame[self.top : self.top + self.size[1], self.left : self.left + self.size[0]]

    def cut(self, frame: np.ndarray, flip: bool, fill: Any) -> np.ndarray:
        """Crop, flip, then pad below and to the right. For an image, `fill` is 8-bit RGB."""
        view = self.view(frame)
        below, right = self.size[1] - view.shape[0], self.size[0] - view.shape[1]
        if view.ndim == 3 and (view.dtype != np.uint8 or view.shape[2] > 3):
            colour = np.resize(fill, view.shape[2]) / (1 if view.dtype == np.uint8 else 255)
            crop = np.empty((*self.size[::-1], view.shape[2]), view.dtype)
            crop[len(view) :], crop[:, view.shape[1] :] = colour, colour
            crop[: len(view), : view.shape[1]] = view[:, ::-1] if flip else view
            return crop
        view = cv2.flip(view, 1) if flip else view
        return cv2.copyMakeBorder(view, 0, below, 0, right, cv2.BORDER_CONSTANT, value=fill)
