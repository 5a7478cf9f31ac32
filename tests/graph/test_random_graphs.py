import pytest

pytest.importorskip("torch")

import tensorcore as tc
from tests.graph.checking import assert_matches, make_input
from tests.graph.random_graphs import RandomNetwork
from tests.ops.images import LAYOUTS


def check_random_network(seed, precision, step_count=8):
    """The model is compiled for one batch size and memory format, and called with a random one of each."""
    network = RandomNetwork(seed, step_count)
    model = tc.compile(network, make_input(1, *network.input_shape), precision=precision)
    x = make_input(network.rng.randint(1, 3), *network.input_shape, seed=seed)
    x = x.astype(network.rng.choice(("float16", "float32")))
    assert_matches(model, network, LAYOUTS[network.rng.choice(("contiguous", "channels last"))](x))


def test_a_small_random_network_matches_pytorch(kernel_arch):
    check_random_network(0, "fp16", step_count=4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(1, 25))
def test_random_networks_match_pytorch_in_fp16(kernel_arch, seed):
    check_random_network(seed, "fp16")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("seed", "precision"), list(enumerate(["bf16", "fp32"] * 3, 100)))
def test_random_networks_match_pytorch_in_other_precisions(kernel_arch, seed, precision):
    check_random_network(seed, precision)
