import numpy as np
import pytest

import tensorcore as tc
from tensorcore.ops.binary import algorithms
from tensorcore.ops.binary.packing import get_word_count, plan_pack
from tensorcore.ops.binary.popcount import PopcountConv, PopcountSmallGemm
from tensorcore.ops.binary.problem import BinaryEpilogueSpec, make_conv_problem
from tensorcore.ops.binary.sm80 import MmaConv
from tensorcore.ops.binary.sm90 import WgmmaConv
from tensorcore.ops.binary.weight_stationary import WeightStationaryConv
from tensorcore.ops.window import Window
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Constant, Plan
from tensorcore.target import GPUS, make_target
from tests.binary.reference import assert_bits, reference_conv2d, to_signs
from tests.ops.images import make_random_array


def make_problem(gpu="h100", channel_count=128, image_size=16, filter_size=3, stride=1, vectors=("threshold",)):
    plan = Plan(make_target(GPUS[gpu]))
    word_count = get_word_count(channel_count)
    x = plan.empty((2, image_size, image_size, word_count), np.int32)
    filters = plan.empty((64, filter_size, filter_size, word_count), np.int32)
    window = Window(size=(filter_size, filter_size), stride=(stride, stride))
    epilogue = BinaryEpilogueSpec(**{name: plan.empty((64,), np.float32) for name in vectors})
    return plan, make_conv_problem(plan, x, filters, channel_count=channel_count, window=window, epilogue=epilogue)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, WeightStationaryConv),
        ({"channel_count": 640}, WeightStationaryConv),
        ({"channel_count": 641}, WgmmaConv),
        ({"vectors": ()}, WgmmaConv),
        ({"stride": 2}, WgmmaConv),
        ({"stride": 9}, MmaConv),
        ({"gpu": "a100"}, MmaConv),
        ({"gpu": "t4"}, PopcountConv),
        ({"vectors": ("scale", "bias")}, PopcountConv),
        ({"image_size": 1, "filter_size": 1}, PopcountSmallGemm),
    ],
)
def test_auto_selects_the_expected_implementation_and_earlier_candidates_raise(options, expected):
    plan, problem = make_problem(**options)
    candidates = algorithms.list_candidates(problem, "auto")
    index = [candidate.can_implement(problem) for candidate in candidates].index(True)
    assert type(candidates[index]) is expected
    for candidate in candidates[:index]:
        with pytest.raises(ValueError):
            candidate.plan(plan, problem)
    assert not plan.launches


def test_the_staged_epilogue_rejects_a_threshold():
    _, sums_problem = make_problem(vectors=())
    (staged_config,) = (config for config in WgmmaConv().list_configs(sums_problem) if config.use_staged_epilogue)
    with pytest.raises(ValueError, match="use_staged_epilogue needs int32 sums"):
        WgmmaConv().plan(*make_problem(), staged_config)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel_arch", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("threshold", [None, 3])
def test_every_wgmma_config_matches_numpy(kernel_arch, threshold):
    """With a threshold, 132 filters are padded to 256 columns, which two tiles of 192 overrun."""
    x = make_random_array((3, 33, 19, 19), "f4")
    weight = make_random_array((132, 33, 3, 3), "f4")
    sums = reference_conv2d(to_signs(x), to_signs(weight), (2, 2), (1, 1))
    config_counts = []

    def plan_conv2d(plan, x, weight, config_index):
        vector = None if threshold is None else plan.constant(Constant(np.full(132, threshold, np.float32)))
        window = Window(size=(3, 3), stride=(2, 2), padding=(1, 1))
        epilogue = BinaryEpilogueSpec(threshold=vector)
        images, filters = (plan_pack(plan, tensor, 1).words for tensor in (x, weight))
        problem = make_conv_problem(plan, images, filters, channel_count=33, window=window, epilogue=epilogue)
        configs = WgmmaConv().list_configs(problem)
        config_counts.append(len(configs))
        WgmmaConv().plan(plan, problem, configs[config_index])
        return problem.out

    operation = Operation(plan_conv2d)
    operation((x, weight), 0)
    for config_index in range(config_counts[0]):
        result = operation((x, weight), config_index)
        if threshold is None:
            assert np.array_equal(result.transpose(0, 3, 1, 2), sums)
        else:
            assert_bits(tc.binary.Bits(result, axis=1, length=132), sums - threshold)
