import numpy as np
import pytest

import tensorcore as tc
from tensorcore.models.lenet import SHAPES
from tests.ops.images import assert_close, extract_windows, make_random_array

WEIGHTS = {
    name: make_random_array(shape, "f4") / np.float32(np.sqrt(np.prod(shape[1:]))) for name, shape in SHAPES.items()
}


def compute_reference(images):
    features = np.tanh(np.einsum("ncpqrs,kcrs->nkpq", extract_windows(images, (5, 5)), WEIGHTS["conv.weight"]))
    pooled = extract_windows(features, (2, 2), (2, 2)).max((4, 5)).reshape(len(images), -1)
    hidden = np.tanh(pooled @ WEIGHTS["hidden.weight"].T + WEIGHTS["hidden.bias"])
    return hidden @ WEIGHTS["output.weight"].T + WEIGHTS["output.bias"]


def test_uint8_and_float_inputs_match_numpy(default_device, tmp_path):
    images = make_random_array((5, 1, 28, 28), "u1")
    tc.models.LeNet(WEIGHTS).save(tmp_path / "weights.safetensors")
    model = tc.models.LeNet(tmp_path / "weights.safetensors")
    for batch in images, images / np.float32(255):
        assert_close(model(batch), compute_reference(images / 255), 1e-5)
    assert model(images[:0]).shape == (0, 10)


def test_invalid_weights_and_images_raise(default_device):
    with pytest.raises(ValueError, match=r"no conv\.weight"):
        tc.models.LeNet({})
    with pytest.raises(ValueError, match=r"output\.bias has shape \(3,\)"):
        tc.models.LeNet(WEIGHTS | {"output.bias": np.zeros(3)})
    with pytest.raises(ValueError, match=r"\(N, 1, 28, 28\)"):
        tc.models.LeNet(WEIGHTS)(np.zeros((1, 28, 28), "u1"))
