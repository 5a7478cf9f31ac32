"""Time `tensorcore resnet` from JPEG files to classes, against a torchvision DataLoader and nvJPEG alone.

The images of a directory are copied cyclically into a temporary directory and an uncompressed tar archive, so all are
read from the page cache. Each run of the command is a new process.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import cupy
import numpy as np
import torch
from resnet_agreement import make_torchvision_transform
from torchvision import datasets

from tensorcore.data.image_files import ImageFile, iter_image_files
from tensorcore.data.jpeg import parse_baseline_header
from tensorcore.data.nvjpeg import NvJpeg, compute_row_pitches
from tensorcore.data.pillow import THREAD_COUNT
from tensorcore.models.weights import DEFAULT_RESNET18, resnet18_preprocessing

BATCH_SIZE = 256


class CommandResult(NamedTuple):
    images_per_second: float
    top_classes: dict[str, int]  # by file name
    peak_host_bytes: int
    peak_gpu_bytes: int


def measure_data_loader_rate(directory: Path, weights: str) -> float:
    """Return the images per second of the DataLoader alone, after its workers have started."""
    images = datasets.ImageFolder(directory, make_torchvision_transform(resnet18_preprocessing(weights)))
    batches = iter(torch.utils.data.DataLoader(images, batch_size=64, num_workers=THREAD_COUNT))
    list(itertools.islice(batches, 2 * THREAD_COUNT))
    start = time.perf_counter()
    image_count = sum(len(labels) for _, labels in itertools.islice(batches, 6 * THREAD_COUNT))
    return image_count / (time.perf_counter() - start)


def measure_decoder_rate(files: list[ImageFile], batch_count: int = 100) -> float:
    """Return the images per second from JPEG in host memory to RGB on the GPU, for the median batch."""
    jpegs = itertools.cycle(
        [(file.content, header) for file in files if (header := parse_baseline_header(file.content))]
    )
    seconds = []
    stream = cupy.cuda.Stream(non_blocking=True)
    with closing(NvJpeg()) as decoder:
        for _ in range(batch_count):
            contents, headers = zip(*itertools.islice(jpegs, BATCH_SIZE), strict=True)
            widths, heights, _ = np.array(headers).T
            pitches = compute_row_pitches(widths)
            end_offsets = np.cumsum(pitches * heights)
            output = cupy.empty(int(end_offsets[-1]), np.uint8)
            start = time.perf_counter()
            if not decoder.decode(contents, output.data.ptr + end_offsets - pitches * heights, pitches, stream):
                raise RuntimeError("nvJPEG failed to decode a file")
            seconds.append(time.perf_counter() - start)
    cupy.get_default_memory_pool().free_all_blocks()
    return BATCH_SIZE / float(np.median(seconds))


def run_command(path: Path, weights: str, *flags: str) -> CommandResult:
    """Run `tensorcore resnet` in a new process, and poll its memory use on the host and on the GPU."""
    with tempfile.NamedTemporaryFile(suffix=".json") as report_file:
        arguments = ["resnet", str(path), "--weights", weights, "--json", report_file.name, *flags]
        initial_free_bytes = cupy.cuda.runtime.memGetInfo()[0]
        min_free_bytes = initial_free_bytes
        peak_host_bytes = 0
        with subprocess.Popen([sys.executable, "-m", "tensorcore", *arguments], stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                min_free_bytes = min(min_free_bytes, cupy.cuda.runtime.memGetInfo()[0])
                resident_page_count = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
                peak_host_bytes = max(peak_host_bytes, resident_page_count * os.sysconf("SC_PAGE_SIZE"))
                time.sleep(0.05)
        if process.returncode:
            raise RuntimeError(f"tensorcore {' '.join(arguments)} exited with status {process.returncode}")
        report = json.loads(Path(report_file.name).read_text())
    return CommandResult(
        images_per_second=report["images_per_second"],
        top_classes={Path(row["file"]).name: row["top5"][0] for row in report["predictions"]},
        peak_host_bytes=peak_host_bytes,
        peak_gpu_bytes=initial_free_bytes - min_free_bytes,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="JPEG files")
    parser.add_argument("--files", type=int, default=40_000, help="the number of copies (default %(default)s)")
    parser.add_argument("--times", type=int, default=10, help="the longest run reads the copies this many times")
    parser.add_argument("--weights", default=DEFAULT_RESNET18)
    parser.add_argument("--nvml", metavar="FILE", help="log the power and energy of the longest run")
    options = parser.parse_args()
    files = list(iter_image_files(options.directory))
    print(f"{len(files)} files of {np.mean([len(file.content) for file in files]) / 1e3:.0f} KB; {THREAD_COUNT} cores")

    with tempfile.TemporaryDirectory() as temporary_directory:
        copies_directory = Path(temporary_directory, "copies")
        tar_path = Path(temporary_directory, "copies.tar")
        links_directory = Path(temporary_directory, "links")
        (copies_directory / "all").mkdir(parents=True)
        for index, file in zip(range(options.files), itertools.cycle(files)):
            (copies_directory / "all" / f"{index:07}.jpg").write_bytes(file.content)
        subprocess.run(["tar", "-cf", tar_path, "-C", copies_directory, "all"], check=True)
        links_directory.mkdir()
        for index in range(options.times):
            (links_directory / str(index)).symlink_to(copies_directory)

        loader_rate = measure_data_loader_rate(copies_directory, options.weights)
        decoder_rate = measure_decoder_rate(files)
        print(f"DataLoader {loader_rate:,.0f} images per second; nvJPEG alone {decoder_rate:,.0f}", flush=True)
        nvml_flags = [f"--nvml={options.nvml}"] if options.nvml else []
        runs = {
            "Pillow": (copies_directory, ["--decoder=pillow"]),
            "directory": (copies_directory, ["--decoder=nvjpeg"]),
            "tar": (tar_path, ["--decoder=nvjpeg"]),
            f"directory × {options.times}": (links_directory, ["--decoder=nvjpeg", *nvml_flags]),
        }
        expected_classes: dict[str, int] = {}
        for name, (path, flags) in runs.items():
            result = run_command(path, options.weights, *flags)
            if name == "Pillow":  # The first copy of each distinct file is the reference.
                expected_classes = dict(itertools.islice(result.top_classes.items(), len(files)))
            agreement = np.mean([result.top_classes[file] == expected for file, expected in expected_classes.items()])
            rate = result.images_per_second
            print(
                f"{name}: {rate:,.0f} images per second, {rate / loader_rate:.1f}× the DataLoader, "
                f"{rate / decoder_rate:.0%} of nvJPEG alone; Pillow's class on {agreement:.1%}; "
                f"peak {result.peak_host_bytes / 1e6:,.0f} MB on the host, "
                f"{result.peak_gpu_bytes / 1e6:,.0f} MB on the GPU",
                flush=True,
            )


if __name__ == "__main__":
    main()
