"""Classify Fashion-MNIST's 10,000 test images as one batch. PyTorch trains, and our kernels run the inference."""

import argparse
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import tensorcore as tc
from tensorcore.cli.console import print_diagnostic
from tensorcore.cli.devices import Device
from tensorcore.cli.options import parse_positive_int
from tensorcore.cli.script import run_script
from tensorcore.data.files import get_download_directory
from tensorcore.models.weights import read_safetensors
from tensorcore.profiling import compare, monitor_from

if TYPE_CHECKING:
    from torch import nn

    from tensorcore.models.lenet import LeNet

BATCH_SIZE = 128
LEARNING_RATE = 2e-3
SIMULATOR_IMAGE_COUNT = 256


def make_pytorch_lenet() -> "nn.Module":
    """Return the network in PyTorch, with the parameter names that `tc.models.LeNet` reads."""
    from torch import nn

    layers = OrderedDict(
        conv=nn.Conv2d(1, 50, 5, bias=False),
        tanh1=nn.Tanh(),
        pool=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        hidden=nn.Linear(50 * 12 * 12, 500),
        tanh2=nn.Tanh(),
        output=nn.Linear(500, 10),
    )
    return nn.Sequential(layers)


def select_torch_device(device: Device) -> str:
    import torch

    return "cuda" if torch.cuda.is_available() and not device.is_simulated else "cpu"


def train_lenet(
    images: np.ndarray, labels: np.ndarray, epoch_count: int, seed: int, device: Device
) -> dict[str, np.ndarray]:
    """Train with AdamW and a one-cycle learning rate schedule, and return the state dict."""
    import torch

    torch.manual_seed(seed)
    torch_device = select_torch_device(device)
    network = make_pytorch_lenet().to(torch_device, memory_format=torch.channels_last)
    inputs = torch.tensor(images, device=torch_device)
    targets = torch.tensor(labels, device=torch_device)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    step_count = epoch_count * -(-len(inputs) // BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, step_count)
    for epoch in range(epoch_count):
        loss_sum = torch.zeros((), device=torch_device)
        for indices in torch.randperm(len(inputs), device=torch_device).split(BATCH_SIZE):
            logits = network(inputs[indices] / 255)
            loss = torch.nn.functional.cross_entropy(logits, targets[indices], label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            loss_sum += loss.detach() * len(indices)
        print_diagnostic(f"epoch {epoch + 1} of {epoch_count}: loss {loss_sum.item() / len(inputs):.4f}")
    return {name: tensor.cpu().numpy() for name, tensor in network.state_dict().items()}


def compare_with_pytorch(
    model: "LeNet", weights_path: Path, images: np.ndarray, classes: np.ndarray, device: Device
) -> None:
    import torch

    torch_device = select_torch_device(device)
    network = make_pytorch_lenet().requires_grad_(False).to(torch_device)
    arrays = read_safetensors(weights_path)[0]
    network.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
    inputs = torch.tensor(images, device=torch_device) / 255
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        expected = torch.cat([network(batch).argmax(1) for batch in inputs.split(1000)]).cpu().numpy()
        print(f"PyTorch gives the same class for {np.mean(expected == classes):.2%} of the images")
        if torch_device == "cuda":
            contenders = {"tensorcore": lambda: model(inputs), "PyTorch": lambda: network(inputs)}
            print(compare(contenders, rtol=0, atol=0.05 if model.precision == "tf32" else 1e-3))


def run_experiment(options: argparse.Namespace, device: Device) -> None:
    images, labels = tc.data.fashion_mnist(options.path)
    weights_path = (options.weights or get_download_directory() / "lenet_fashion.safetensors").expanduser()
    needs_training = options.train or not (options.weights or weights_path.exists())
    if needs_training:
        print_diagnostic(f"Training with PyTorch; the weights are saved to {weights_path}.")
        weights_path.parent.mkdir(parents=True, exist_ok=True)
        train_images, train_labels = tc.data.fashion_mnist(options.path, "train")
        state_dict = train_lenet(train_images, train_labels, options.epochs, options.seed, device)
        tc.models.LeNet(state_dict).save(weights_path)

    limit = options.limit or (SIMULATOR_IMAGE_COUNT if device.is_simulated else None)
    images = images[:limit]
    labels = labels[:limit]
    model = tc.models.LeNet(weights_path, options.precision)
    batch = device.to_device(images)
    classes = device.to_host(model(batch)).argmax(1)
    print(f"Accuracy {np.mean(classes == labels):.2%} on {len(images):,} test images, on {device.name}")
    with monitor_from(options) as monitor, monitor.phase("inference"):
        if not device.is_simulated:
            seconds = device.measure_seconds_per_call(model, batch, call_count=200 if options.nvml else 10)
            print(f"{seconds * 1e3:.3f} ms per batch: {len(images) / seconds:,.0f} images per second")
    for layer, seconds in [] if device.is_simulated else model.profile(batch):
        print(f"  {layer:16}{seconds * 1e3:7.3f} ms")
    if needs_training or options.compare:
        compare_with_pytorch(model, weights_path, images, classes, device)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path", nargs="?", type=Path, help="a directory of the IDX files, gzipped or not (default: download them)"
    )
    parser.add_argument(
        "--weights", type=Path, metavar="FILE", help="default: a file in the cache, which the first run trains"
    )
    parser.add_argument(
        "--train", action="store_true", help="train the network and save the weights, replacing any existing file"
    )
    parser.add_argument("--epochs", type=parse_positive_int, default=8, metavar="N", help="default 8")
    parser.add_argument(
        "--precision", choices=("full", "split", "tf32"), default="full", help="of the dense layers (default full)"
    )
    parser.add_argument(
        "--compare", action="store_true", help="check the classes and the time against PyTorch, as --train does"
    )
    parser.add_argument(
        "--limit",
        type=parse_positive_int,
        metavar="N",
        help=f"test images (default all; {SIMULATOR_IMAGE_COUNT} on the simulator)",
    )
    run_script(parser, arguments, run_experiment)


if __name__ == "__main__":
    main()
