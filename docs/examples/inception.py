"""A GoogLeNet inception module in two launches, with its biases and ReLUs fused, and nothing unfolded or concatenated.

    python docs/examples/inception.py

It is checked against PyTorch. With no GPU it runs a small module on the emulator.
"""

import functools
import itertools

import attrs
import numpy as np
import torch
from torch.nn import functional

import flexgemm as fg
from flexgemm.layouts import Im2col


@attrs.frozen
class MaxPooled(fg.Layout):
    """The largest of each pixel's 3 x 3 neighbours, as channels by pixels."""

    image: fg.Array

    @property
    def shape(self):
        channels, height, width = self.image.shape
        return channels, height * width

    def element(self, channel, pixel):
        sides = self.image.shape[1:]
        places = zip(fg.lang.digits(pixel, sides), sides, strict=True)
        rows, columns = ([np.clip(at + step, 0, side - 1) for step in (-1, 0, 1)] for at, side in places)
        return functools.reduce(np.maximum, (self.image[channel, *at] for at in itertools.product(rows, columns)))


def bias_relu(acc, bias):
    return np.maximum(acc + bias, 0)


def convolve(layers, inputs, outputs):
    """Images are (channels, height, width), with the channels last in memory. So are the filters."""
    filters = [weight.permute(0, 2, 3, 1).flatten(1) for weight, _ in layers]
    biases, out = [bias[:, None] for _, bias in layers], [image.flatten(1) for image in outputs]
    fg.grouped_matmul(filters, inputs, biases, epilogue=bias_relu, out=out)


def inception(x, layers):
    """`x` is one image. `layers` has the weights and the biases of the six convolutions."""
    (_, _, height, width), (one, reduce3, three, reduce5, five, projection) = x.shape, layers

    def images(*layers):
        channels = [len(weight) for weight, _ in layers]
        whole = x.new_empty(height, width, sum(channels)).permute(2, 0, 1)
        return whole, whole.split(channels)

    (result, parts), (_, reduced) = images(one, three, five, projection), images(reduce3, reduce5)
    convolve([one, reduce3, reduce5], [x[0].flatten(1)] * 3, [parts[0], *reduced])
    windows = [Im2col(image, n, padding=n // 2, channels_last=True) for image, n in zip(reduced, (3, 5), strict=True)]
    convolve([three, five, projection], [*windows, MaxPooled(x[0])], parts[1:])
    return result[None]


def convolution_relu(x, weight, bias):
    return functional.conv2d(x, weight, bias, padding=weight.shape[-1] // 2).relu_()


def in_pytorch(x, layers, convolution=convolution_relu):
    one, reduce3, three, reduce5, five, projection = layers
    paths = (x, [one]), (x, [reduce3, three]), (x, [reduce5, five]), (functional.max_pool2d(x, 3, 1, 1), [projection])
    return torch.cat([functools.reduce(lambda y, layer: convolution(y, *layer), path, y) for y, path in paths], 1)


def drawn(side, channels, filters, **options):
    """An image and a module's layers, at random."""

    def layer(count, inputs, n):
        weight = torch.randn(count, n, n, inputs, **options).permute(0, 3, 1, 2) / (inputs * n * n) ** 0.5
        return weight, torch.randn(count, **options)

    inputs = channels, channels, filters[1], channels, filters[3], channels
    x = torch.randn(1, side, side, channels, **options).permute(0, 3, 1, 2)
    return x, list(map(layer, filters, inputs, (1, 1, 3, 1, 5, 1)))


if __name__ == "__main__":
    if torch.cuda.is_available():
        x, layers = drawn(28, 192, (64, 96, 128, 16, 32, 32), dtype=torch.float16, device="cuda")
    else:
        x, layers = drawn(6, 16, (8, 16, 8, 8, 8, 8), dtype=torch.float16)
    result, expected = inception(x, layers), in_pytorch(x.float(), [(w.float(), b.float()) for w, b in layers])
    torch.testing.assert_close(result.float(), expected, atol=0.01, rtol=0.01)
    print(f"{tuple(x.shape)} -> {tuple(result.shape)}, as in PyTorch")
