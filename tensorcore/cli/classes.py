"""The classes of a classifier: those that its config names, ImageNet's, or unnamed indices."""

from collections.abc import Callable
from typing import NamedTuple

from tensorcore.data.imagenet import IMAGENET_CLASS_COUNT, infer_imagenet_label
from tensorcore.data.labels import class_name
from tensorcore.models.timm_config import TimmConfig


class ModelClasses(NamedTuple):
    """`is_imagenet` means that index n is ImageNet's class n, so that ImageNet's file names imply labels."""

    class_count: int
    is_imagenet: bool
    get_display_name: Callable[[int], str]
    label_names: list[str] | None = None


def get_model_classes(config: TimmConfig | None, class_count: int) -> ModelClasses:
    """Return the classes of a head with `class_count` outputs. Without `label_names`, 1,000 outputs are ImageNet's."""
    names = config.get_label_names(class_count) if config else None
    if class_count == IMAGENET_CLASS_COUNT and all(map(_is_imagenet_name, names or (), range(class_count))):
        return ModelClasses(class_count=class_count, is_imagenet=True, get_display_name=class_name)
    if config is None or names is None:
        return ModelClasses(class_count=class_count, is_imagenet=False, get_display_name=str)
    descriptions = [config.get_label_description(name) for name in names]
    return ModelClasses(
        class_count=class_count, is_imagenet=False, get_display_name=descriptions.__getitem__, label_names=names
    )


def _is_imagenet_name(name: str, index: int) -> bool:
    """Return whether `name` is the WordNet id or the English name of ImageNet's class `index`."""
    is_wordnet_id = infer_imagenet_label(f"{name}/") == index
    return is_wordnet_id or name.partition(",")[0].casefold() == class_name(index).casefold()
