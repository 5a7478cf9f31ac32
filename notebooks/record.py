"""Record the measurements in `stored/`. Needs a GPU and PyTorch, and takes about half a minute."""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from common import FORMAT_VERSION, STORED_DIRECTORY

import tensorcore as tc
from experiments.benchmarks import case, peers, weights
from tensorcore.models.binary_weights import load_binary_vgg
from tensorcore.profiling.types import Workload

PHASE_SECONDS = 1.5
IDLE_SECONDS = 0.7
RESNET_BATCH_SIZE = 256
VGG_BATCH_SIZE = 4096


def record_trace(workloads: dict[str, Workload], path: Path) -> None:
    with tc.profiling.Monitor(path, interval=0.05) as monitor:
        for name, call in workloads.items():
            time.sleep(IDLE_SECONDS)
            with monitor.phase(name):
                deadline = time.perf_counter() + PHASE_SECONDS
                while time.perf_counter() < deadline:
                    for _ in range(5):
                        call()
                    torch.cuda.synchronize()
        time.sleep(IDLE_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", nargs="?", type=Path, help="CIFAR-10 (default: download it)")
    parser.add_argument("--output", type=Path, default=STORED_DIRECTORY, help="the output directory")
    args = parser.parse_args()
    peers.configure_pytorch()

    pixels, labels = tc.data.cifar10(args.cifar)
    resnet = tc.models.resnet18(weights=weights.make_random_resnet18())
    vgg = tc.models.binary_vgg()
    resnet_images = case.make_random(RESNET_BATCH_SIZE, 3, 224, 224)
    vgg_images = torch.tensor(pixels[:VGG_BATCH_SIZE], device="cuda")
    float_vgg = peers.FloatVgg(load_binary_vgg())
    float_vgg_images = case.to_channels_last(vgg_images.half() / 128 - 1)
    workloads = {
        "ResNet-18, fp16": lambda: resnet(resnet_images),
        "VGG, fp16 (cuDNN)": lambda: float_vgg(float_vgg_images),
        "VGG, bits": lambda: vgg(vgg_images),
    }
    for call in workloads.values():
        call()  # The first call compiles.
    record_trace(workloads, args.output / "power.csv")

    confusion = np.zeros((10, 10), int)
    np.add.at(confusion, (labels, vgg(pixels).argmax(axis=1)), 1)
    content = {
        "version": FORMAT_VERSION,
        "gpu": torch.cuda.get_device_name(),
        "resnet_layers": resnet.profile(resnet_images),
        "vgg_layers": vgg.profile(vgg_images),
        "confusion": confusion.tolist(),
    }
    (args.output / "measurements.json").write_text(json.dumps(content) + "\n")


if __name__ == "__main__":
    main()
