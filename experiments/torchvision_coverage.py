"""Compile and plan every torchvision classifier, and write the table of docs/compile.md. It needs no GPU.

Nothing is run: the script shows which architectures `tc.compile` accepts, and how many launches each becomes.
"""

import argparse
import itertools
import re
from pathlib import Path

import numpy as np
import torch
from torchvision import models

import tensorcore as tc

PAGE = Path(__file__).parents[1] / "docs/compile.md"
TABLE_PATTERN = re.compile(r"(?<=<!-- torchvision -->\n).*(?=<!-- /torchvision -->)", re.DOTALL)
BATCH_SIZES = {"h100": 1, "a100": 8}  # by GPU


def make_module(name: str) -> torch.nn.Module:
    """Return an architecture whose weights are one broadcast value, which is fast to create and takes no memory."""
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    with torch.device("cpu" if name.startswith("regnet") else "meta"), SkipInitialization():
        module = models.get_model(name, **options)
    for submodule in module.modules():
        for key, tensor in [*submodule.named_parameters(recurse=False), *submodule.named_buffers(recurse=False)]:
            value = torch.full((), 0.01, dtype=tensor.dtype).expand(tensor.shape)
            setattr(submodule, key, torch.nn.Parameter(value) if isinstance(tensor, torch.nn.Parameter) else value)
    return module.eval()


class SkipInitialization(torch.overrides.TorchFunctionMode):
    """RegNet's constructor computes its widths with tensors, so it cannot run on the meta device."""

    def __torch_function__(
        self, function: object, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if getattr(function, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else (kwargs or {})["tensor"]
        return function(*args, **kwargs or {})  # type: ignore[operator]


def check_architecture(name: str) -> str:
    """Return the launch count on an H100 at batch size 1, or the reason for a refusal."""
    size = models.get_model_weights(name).DEFAULT.transforms().crop_size[0]
    size = 224 if name.startswith("vit") else size  # The constructor's default, whatever the weights use.
    examples = [np.empty((count, size, size, 3), np.float16).transpose(0, 3, 1, 2) for count in BATCH_SIZES.values()]
    try:
        model = tc.compile(make_module(name), examples[0])
        explanations = [model.explain(example, gpu=gpu) for gpu, example in zip(BATCH_SIZES, examples, strict=True)]
    except (tc.graph.UnsupportedOperationError, ValueError) as error:
        return f"refused: {error}"
    return str(sum(len(layer.kernels) for layer in explanations[0].layers))


def format_table(results: dict[str, str]) -> str:
    planned_count = sum(map(str.isdecimal, results.values()))
    lines = [f"{planned_count} of {len(results)} architectures are planned.", ""]
    lines += ["| Family | Architectures, with their launches or the reason for a refusal |", "|---|---|"]
    for family, names in itertools.groupby(results, lambda name: re.split(r"[_\d]", name)[0]):
        lines.append(f"| {family} | {', '.join(f'`{name}` {results[name]}' for name in names)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="check only these architectures, and leave the page unchanged")
    options = parser.parse_args()
    results = {}
    for name in options.names or models.list_models(models):
        results[name] = check_architecture(name)
        print(name, results[name], flush=True)
    if not options.names:
        PAGE.write_text(TABLE_PATTERN.sub(lambda _: format_table(results), PAGE.read_text()))


if __name__ == "__main__":
    main()
