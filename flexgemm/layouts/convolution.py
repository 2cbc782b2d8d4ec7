"""Images as the matrices that make a convolution a product."""

from typing import Any

import attrs
import numpy as np

from ..component import Array
from ..lang import digits
from .base import Layout


def _pair(name: str, least: int, **options: Any) -> Any:
    def convert(value: Any) -> tuple[int, ...]:
        pair = tuple(value) if np.ndim(value) == 1 else (value, value)
        if len(pair) != 2 or not all(hasattr(x, "__index__") and x >= least for x in pair):
            raise ValueError(f"Im2col's {name} must be an int of {least} or more, or two of them, not {value!r:.60}")
        return tuple(map(int, pair))

    return attrs.field(converter=convert, **options)


@attrs.frozen
class Im2col(Layout):
    """Images of (..., channels, height, width), with a column for each place of a window, as in PyTorch's `unfold`.

    Its rows go by channel, and then by the window's row and column. So `weights.reshape(filters, -1)` times it is the
    convolution, of shape (..., filters, places). The padding is zeros.

    With `channels_last`, they go by the window's row and column, and then by channel, to suit
    `weights.transpose(0, 2, 3, 1)`. If the images' channels are contiguous too, they are loaded as vectors.
    """

    images: Array
    window: tuple[int, int] = _pair("window", 1)
    stride: tuple[int, int] = _pair("stride", 1, default=1)
    padding: tuple[int, int] = _pair("padding", 0, default=0)
    dilation: tuple[int, int] = _pair("dilation", 1, default=1)
    channels_last: bool = attrs.field(default=False, kw_only=True)

    @property
    def places(self) -> tuple[int, int]:
        """The height and width of the convolution."""
        if len(shape := tuple(map(int, self.images.shape))) < 3:
            raise ValueError(f"Im2col needs images of (..., channels, height, width), not of shape {shape}")
        axes = zip(shape[-2:], self.window, self.stride, self.padding, self.dilation, strict=True)
        down, across = ((n + 2 * pad - gap * (size - 1) - 1) // step + 1 for n, size, step, pad, gap in axes)
        if min(down, across) < 1:
            raise ValueError(f"Im2col's window of {self.window} does not fit in padded images of {shape[-2:]}")
        return down, across

    @property
    def shape(self) -> tuple[int, ...]:
        (down, across), (*batch, channels, _, _) = self.places, self.images.shape
        return (*batch, channels * self.window[0] * self.window[1], down * across)

    def element(self, *index: Any) -> Any:
        *batch, row, place = index
        channels, places = self.images.shape[-3], digits(place, self.places)
        if self.channels_last:
            *taps, channel = digits(row, (*self.window, channels))
        else:
            channel, *taps = digits(row, (channels, *self.window))
        y, x = (places[at] * self.stride[at] + taps[at] * self.dilation[at] - self.padding[at] for at in (0, 1))
        return self.images[(*batch, channel, y, x)]
