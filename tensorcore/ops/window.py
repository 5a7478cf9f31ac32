"""The geometry of a convolution or pooling window."""

from dataclasses import dataclass

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """A sliding window over an image. Each pair is (height, width)."""

    size: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    extra_padding: Pair = (0, 0)  # after the last row and column. Only real-valued convolutions support it.

    @property
    def is_padded(self) -> bool:
        return any((*self.padding, *self.extra_padding))

    @property
    def span(self) -> Pair:
        """The size in input pixels, after dilation."""
        return (self.size[0] - 1) * self.dilation[0] + 1, (self.size[1] - 1) * self.dilation[1] + 1

    def get_output_size(self, height: int, width: int) -> Pair:
        lengths = height + self.extra_padding[0], width + self.extra_padding[1]
        axes = zip(lengths, self.padding, self.span, self.stride, strict=True)
        output_height, output_width = (
            (length + 2 * padding - span) // stride + 1 for length, padding, span, stride in axes
        )
        return output_height, output_width
