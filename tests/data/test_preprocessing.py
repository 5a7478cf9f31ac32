import numpy as np
import pytest
from PIL import Image

from tensorcore.data import Preprocessing
from tests.data.samples import make_image


@pytest.mark.parametrize(
    ("size", "geometry"),
    [((500, 375), (341, 256, 58, 16)), ((375, 504), (256, 344, 16, 60)), ((343, 256), (343, 256, 60, 16))],
)
def test_long_side_rounds_down_and_crop_offset_rounds_to_even(size, geometry):
    assert Preprocessing().geometry(*size) == geometry


def test_squash_gives_every_image_of_a_batch_the_same_geometry():
    geometry = Preprocessing(crop_mode="squash").geometry(np.array([500, 30]), np.array([375, 900]))
    assert np.column_stack(geometry).tolist() == [[256, 256, 16, 16]] * 2


def test_downscaling_is_antialiased():
    stripes = np.zeros((1000, 1000, 3), np.uint8)
    stripes[:, ::2] = 255
    assert np.abs(Preprocessing().pixels(Image.fromarray(stripes)) - 127.5).max() < 8


def test_extreme_aspect_ratio_resizes_only_the_crop_region():
    image = make_image(400, 8)
    expected = np.asarray(image.resize((800, 16), Image.Resampling.BILINEAR))[2:14, 394:406]
    assert np.abs(Preprocessing(16, 12).pixels(image).astype(int) - expected).max() <= 1
    assert Preprocessing().pixels(make_image(1, 60_000)).shape == (224, 224, 3)


@pytest.mark.parametrize("size", [(500, 375), (57, 91), (333, 500), (1, 1)])
@pytest.mark.parametrize("preprocessing", [Preprocessing(), Preprocessing(235, 224, "bicubic")])
def test_equals_torchvision(size, preprocessing):
    functional = pytest.importorskip("torchvision.transforms.functional")
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    resized = functional.resize(image, preprocessing.resize, functional.InterpolationMode(preprocessing.interpolation))
    tensor = functional.to_tensor(functional.center_crop(resized, 224))
    expected = functional.normalize(tensor, preprocessing.mean, preprocessing.std).numpy()
    np.testing.assert_array_equal(preprocessing(image), expected, strict=True)
