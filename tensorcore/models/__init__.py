"""Neural networks that run on tensorcore's kernels."""

from tensorcore.lazy import make_lazy_attributes

__getattr__, __dir__ = make_lazy_attributes(
    __name__,
    {
        "binary_vgg": "vgg",
        "resnet18": "resnet",
        "ResNet18": "resnet",
        "LeNet": "lenet",
        "load_classifier": "classifiers",
    },
)
