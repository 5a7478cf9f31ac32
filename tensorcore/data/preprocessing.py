"""Resizing, cropping and normalising, with exactly torchvision's geometry."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

INTERPOLATIONS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
CROP_MODES = ("center", "squash")
MAX_RESIZE = 4096
# Above this aspect ratio, only the crop region is resized: a 1×10,000 image would otherwise grow to gigabytes.
_MAX_FULL_RESIZE_ASPECT_RATIO = 16

#: A number of pixels: an integer, or an integer array with one element for each image.
type PixelExtent = Any


@dataclass(frozen=True)
class Preprocessing:
    """Scale the short side to `resize`, take the central `crop` pixels square, and normalise.

    The defaults are those of torchvision's ResNet-18. `crop_mode="squash"` scales both sides to `resize`, as in timm.
    """

    resize: int = 256
    crop: int = 224
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_mode: str = "center"

    def __post_init__(self) -> None:
        if not 1 <= self.crop <= self.resize <= MAX_RESIZE:
            raise ValueError(
                f"expected 1 <= crop <= resize <= {MAX_RESIZE}, got crop={self.crop}, resize={self.resize}"
            )
        if self.interpolation not in INTERPOLATIONS:
            raise ValueError(f"interpolation must be {' or '.join(INTERPOLATIONS)}, not {self.interpolation!r}")
        if self.crop_mode not in CROP_MODES:
            raise ValueError(f"crop_mode must be {' or '.join(CROP_MODES)}, not {self.crop_mode!r}")
        is_finite = np.isfinite([*self.mean, *self.std]).all()
        if len(self.mean) != 3 or len(self.std) != 3 or not is_finite or min(self.std) <= 0:
            raise ValueError(
                f"mean and std must have three finite values, with std > 0; got {self.mean} and {self.std}"
            )

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Return one RGB image as normalised (3, crop, crop) float32."""
        return self.normalise(self.pixels(image)).transpose(2, 0, 1)

    def geometry(self, width: PixelExtent, height: PixelExtent) -> tuple[PixelExtent, ...]:
        """Return the resized width and height, and the crop's left and top offsets, for integers or arrays.

        The long side rounds down and the crop's offset rounds to even. Other rounding changes 4% of the predictions.
        """
        short_side = np.minimum(width, height)
        is_squash = self.crop_mode == "squash"
        resized_width = self.resize * (short_side if is_squash else width) // short_side
        resized_height = self.resize * (short_side if is_squash else height) // short_side
        left = np.rint((resized_width - self.crop) / 2).astype(int)
        top = np.rint((resized_height - self.crop) / 2).astype(int)
        return resized_width, resized_height, left, top

    def pixels(self, image: Image.Image) -> np.ndarray:
        """Return one RGB image, resized with antialiasing and cropped, as (crop, crop, 3) uint8."""
        width, height, left, top = map(int, self.geometry(*image.size))
        right = left + self.crop
        bottom = top + self.crop
        resampling = INTERPOLATIONS[self.interpolation]
        if max(width, height) <= _MAX_FULL_RESIZE_ASPECT_RATIO * self.resize:
            return np.asarray(image.resize((width, height), resampling).crop((left, top, right, bottom)))
        scale_x = image.width / width
        scale_y = image.height / height
        source_box = (left * scale_x, top * scale_y, right * scale_x, bottom * scale_y)
        return np.asarray(image.resize((self.crop, self.crop), resampling, source_box))

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        """Return uint8 `pixels` (..., width, 3) as normalised float32 of the same shape."""
        # Tiled to a full row, because NumPy is slow to broadcast over an axis of length 3.
        mean = np.tile(np.array(self.mean, np.float32), (pixels.shape[-2], 1))
        std = np.tile(np.array(self.std, np.float32), (pixels.shape[-2], 1))
        return (pixels / np.float32(255) - mean) / std
