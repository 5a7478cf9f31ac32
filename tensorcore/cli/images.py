"""What `tensorcore resnet` and `tensorcore classify` share: their options, and the path from files to a report."""

import argparse
import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib import metadata
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from tensorcore.cli.classes import ModelClasses
from tensorcore.cli.console import print_diagnostic
from tensorcore.cli.devices import use_device
from tensorcore.cli.inference import Classifier, Model
from tensorcore.cli.options import add_shared_arguments, parse_positive_int, select_batch_size
from tensorcore.cli.outputs import open_monitor
from tensorcore.cli.report import open_report
from tensorcore.data.image_files import IMAGE_SUFFIXES, ImageFile, count_images, iter_image_files
from tensorcore.data.imagenet import infer_imagenet_label
from tensorcore.data.images import Batch, iter_image_batches
from tensorcore.data.labels import LabelFile
from tensorcore.data.nvjpeg import get_nvjpeg_unavailable_reason, is_nvjpeg_faster
from tensorcore.data.preprocessing import INTERPOLATIONS, Preprocessing

DEMO_PHOTOS = ("coffee.png", "chelsea.png", "camera.png")
# Pillow decodes fewer images than this in about a second, and to exactly torchvision's pixels.
_LARGE_DATASET_THRESHOLD = 2000
_TYPICAL_FILE_BYTES = 50_000
_DECODER_SAMPLE_COUNT = 16
IMAGE_FILE_NAME = re.compile(f".*({'|'.join(map(re.escape, IMAGE_SUFFIXES))})", re.IGNORECASE | re.DOTALL)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Network:
    """`make_model` runs on the selected device. `settings` go into the report."""

    make_model: Callable[[], Model]
    classes: ModelClasses
    preprocessing: Preprocessing
    preprocessing_source: str
    settings: dict[str, str]


def add_image_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", nargs="?", type=Path, metavar="PATH", help="an image, a directory or a tar (default: 3 demo photos)")
    add("--labels", type=Path, metavar="FILE", help="rows of a file name and a class index, name or WordNet id")
    add_shared_arguments(parser, gpu_batch_size=256)
    add("--decoder", choices=("auto", "pillow", "nvjpeg"), default="auto", help="auto uses nvjpeg for large data sets")
    add = parser.add_argument_group("preprocessing (the defaults are the model's)").add_argument
    add("--resize", type=parse_positive_int, metavar="N", help="scale the short side to N pixels")
    add("--crop", type=parse_positive_int, metavar="N", help="then crop the central N×N pixels")
    add("--interpolation", choices=tuple(INTERPOLATIONS))
    add("--ignore-exif", action="store_true", help="ignore the EXIF orientation, as torchvision does")


def classify_images(options: argparse.Namespace, load_network: Callable[[], Network]) -> None:
    """The images are found before the network is loaded, so that a wrong path fails at once."""
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # `read_pixels` enforces its own limit.
    files = islice(iter_input_files(options.path), options.limit)
    image_count = count_input_files(options.path, options.limit)
    network = load_network()
    preprocessing = network.preprocessing
    get_label = _make_label_lookup(options, network.classes)

    with open_report(options, network.classes.get_display_name) as report, use_device(options.device) as device:
        batch_size = select_batch_size(options, device.is_simulated, image_count or options.limit)
        is_large_gpu_run = not device.is_simulated and _is_large_dataset(options, image_count)
        decoder = _select_decoder(options, device.is_simulated, is_large_gpu_run, batch_size)
        with open_monitor(options) as (monitor, commit_log):
            with monitor.phase("load"):
                model = network.make_model()
                zeros_nhwc = np.zeros((batch_size, preprocessing.crop, preprocessing.crop, 3), np.float16)
                example_batch = device.to_device(zeros_nhwc.transpose(0, 3, 1, 2))
                classifier = Classifier(model=model, device=device, example_batch=example_batch)
                classifier.warm_up()
            loader = _open_batches(decoder, is_large_gpu_run, files, preprocessing, batch_size, not options.ignore_exif)
            with loader as batches, monitor.phase("classify"):
                timings = classifier.classify_batches(batches, get_label, report, image_count, commit_log)
            if not report.image_count:
                raise ValueError(f"no readable image in {options.path}")
        if options.labels and not report.labelled_count:
            raise ValueError(f"{options.labels} matches none of the images; its rows need their file names")
        settings = {
            "device": device.name,
            **network.settings,
            "preprocessing": dataclasses.asdict(preprocessing),
            "preprocessing_source": network.preprocessing_source,
            "decoder": decoder,
            "batch_size": batch_size,
        }
        report.write_summary(settings, timings, classifier.profile_layers() if options.profile else [])


def iter_input_files(path: Path | None) -> Iterator[ImageFile]:
    if path is not None:
        return iter_image_files(path)
    try:
        demo_directory = Path(str(metadata.distribution("scikit-image").locate_file("skimage/data")))
    except metadata.PackageNotFoundError:
        raise ImportError("pass a PATH, or `pip install scikit-image` (the extra `demo`) for demo photos") from None
    return (file for name in DEMO_PHOTOS for file in iter_image_files(demo_directory / name))


def count_input_files(path: Path | None, max_count: int | None) -> int | None:
    file_count = len(DEMO_PHOTOS[:max_count]) if path is None else count_images(path.expanduser(), max_count)
    if file_count == 0:
        raise ValueError(f"{path} contains no images")
    return file_count


def _is_large_dataset(options: argparse.Namespace, image_count: int | None) -> bool:
    if image_count is None:  # Estimate the count of a tar from its size.
        estimated_count = options.path.expanduser().stat().st_size // _TYPICAL_FILE_BYTES
        image_count = min(estimated_count, options.limit or estimated_count)
    return image_count >= _LARGE_DATASET_THRESHOLD


def _select_decoder(options: argparse.Namespace, is_simulated: bool, is_large_gpu_run: bool, batch_size: int) -> str:
    if options.decoder == "pillow" or (options.decoder == "auto" and not is_large_gpu_run):
        return "pillow"
    unavailable_reason = "nvJPEG needs a GPU" if is_simulated else get_nvjpeg_unavailable_reason()
    if unavailable_reason and options.decoder == "nvjpeg":
        raise RuntimeError(unavailable_reason)
    if unavailable_reason:
        print_diagnostic(f"Decoding with Pillow, which is slower: {unavailable_reason}.")
        return "pillow"
    if options.decoder == "nvjpeg":
        return "nvjpeg"
    sample = list(islice(iter_input_files(options.path), _DECODER_SAMPLE_COUNT))
    return "nvjpeg" if is_nvjpeg_faster(sample, batch_size) else "pillow"


@contextmanager
def _open_batches(
    decoder: str,
    is_large_gpu_run: bool,
    files: Iterator[ImageFile],
    preprocessing: Preprocessing,
    batch_size: int,
    apply_exif: bool,
) -> Iterator[Iterator[Batch]]:
    if decoder == "pillow" and not is_large_gpu_run:
        with closing(iter_image_batches(files, preprocessing, batch_size, apply_exif)) as batches:
            yield batches
        return
    from tensorcore.data.gpu_images import GpuDecoder

    gpu_decoder = GpuDecoder(preprocessing, batch_size, apply_exif, use_nvjpeg=decoder == "nvjpeg")
    with closing(gpu_decoder), closing(gpu_decoder.iter_batches(files)) as batches:
        yield batches


def override_preprocessing(
    options: argparse.Namespace, defaults: Preprocessing, source: str
) -> tuple[Preprocessing, str]:
    """Return the weights' preprocessing with the options applied, and its source. `--crop` keeps the crop ratio."""
    if flags := [f"--{name}" for name in ("resize", "crop", "interpolation") if getattr(options, name)]:
        source = f"{' and '.join(flags)}; otherwise {source}"
    crop = options.crop or defaults.crop
    resize = options.resize or crop * defaults.resize // defaults.crop
    interpolation = options.interpolation or defaults.interpolation
    return dataclasses.replace(defaults, resize=resize, crop=crop, interpolation=interpolation), source


def _make_label_lookup(options: argparse.Namespace, classes: ModelClasses) -> Callable[[str], int | None]:
    """Return a function that maps an image's name to its ground-truth class."""
    path = (options.path or Path()).expanduser().absolute()
    directory = path if path.is_dir() else path.parent
    if options.labels is None:
        parent_prefix = f"{directory.name}/"
        return lambda name: infer_imagenet_label(parent_prefix + name) if classes.is_imagenet else None
    label_file = LabelFile(options.labels, classes.label_names or classes.class_count)
    if classes.is_imagenet and label_file.contradicts_imagenet():
        print_diagnostic(
            f"warning: {options.labels} contradicts ImageNet's labels; the devkit's ids are not class indices"
        )
    directory_prefix = f"{directory}/"
    return lambda name: label_file.label(name, directory_prefix)
