"""SigPy's convolution and its two adjoints on prims, which SigPy's own GPU path takes from the removed `cupy.cudnn`.

    python examples/sigpy_convolution.py

The three functions have SigPy's signatures, and take NumPy, CuPy or PyTorch arrays. Each is one pass of a
convolution, real or complex. Run as a script, it recovers an image from two blurred copies, and then their filters.
"""

import argparse
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

import prims

Shape = Sequence[int]


class Layout(NamedTuple):
    """SigPy has any number of batch axes, and channel axes only with `multi_channel`. prims has one of each."""

    batch: Shape
    data: Shape
    filt: Shape
    window: dict[str, Any]

    @staticmethod
    def of(data: Shape, filt: Shape, mode: str, strides: Shape | None, multi_channel: bool) -> "Layout":
        if mode not in ("full", "valid"):
            raise ValueError(f"mode must be 'full' or 'valid', not {mode!r}")
        filt = tuple(filt) if multi_channel else (1, 1, *filt)
        lead = len(data) - (len(filt) - 2) - multi_channel
        image = tuple(data[lead:]) if multi_channel else (1, *data[lead:])
        window = {"padding": mode, "stride": strides or 1, "flip": True}
        return Layout(data[:lead], (int(numpy.prod(data[:lead])), *image), filt, window)

    def as_dst(self, output: Any) -> Any:
        return output.reshape(self.data[0], self.filt[0], *output.shape[2 - len(self.filt) :])


def convolve(
    data: Any, filt: Any, mode: str = "full", strides: Shape | None = None, multi_channel: bool = False, **options: Any
) -> Any:
    layout = Layout.of(data.shape, filt.shape, mode, strides, multi_channel)
    output = prims.ops.convolution(data.reshape(layout.data), filt.reshape(layout.filt), **layout.window, **options)
    return output.reshape(*layout.batch, *output.shape[1 if multi_channel else 2 :])


def convolve_data_adjoint(
    output: Any,
    filt: Any,
    data_shape: Shape,
    mode: str = "full",
    strides: Shape | None = None,
    multi_channel: bool = False,
    **options: Any,
) -> Any:
    layout = Layout.of(data_shape, filt.shape, mode, strides, multi_channel)
    arguments = layout.as_dst(output), filt.reshape(layout.filt), layout.data
    return prims.ops.convolution_backward_data(*arguments, **layout.window, **options).reshape(data_shape)


def convolve_filter_adjoint(
    output: Any,
    data: Any,
    filt_shape: Shape,
    mode: str = "full",
    strides: Shape | None = None,
    multi_channel: bool = False,
    **options: Any,
) -> Any:
    layout = Layout.of(data.shape, filt_shape, mode, strides, multi_channel)
    arguments = data.reshape(layout.data), layout.as_dst(output), layout.filt
    return prims.ops.convolution_backward_weights(*arguments, **layout.window, **options).reshape(filt_shape)


def least_squares(forward: Any, adjoint: Any, measured: Any, steps: int) -> Any:
    """Conjugate gradients on the normal equations."""
    direction = residual = adjoint(measured)
    x = 0 * residual
    for _ in range(steps):
        size = numpy.linalg.norm(residual) ** 2
        step = size / numpy.linalg.norm(image := forward(direction)) ** 2
        x, residual = x + step * direction, residual - step * adjoint(image)
        direction = residual + numpy.linalg.norm(residual) ** 2 / size * direction
    return x


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", help="the default is the first GPU, or else the CPU")
    engine = prims.Engine(parser.parse_args(arguments).engine)
    rng, options = numpy.random.default_rng(0), {"multi_channel": True, "engine": engine}
    image, filt = (rng.standard_normal((*shape, 2), "f4").view("c8")[..., 0] for shape in ((1, 64, 64), (2, 1, 5, 5)))
    blurred = convolve(image, filt, **options)

    found_image = least_squares(
        lambda x: convolve(x, filt, **options),
        lambda y: convolve_data_adjoint(y, filt, image.shape, **options),
        blurred,
        steps=60,
    )
    found_filt = least_squares(
        lambda w: convolve(image, w, **options),
        lambda y: convolve_filter_adjoint(y, image, filt.shape, **options),
        blurred,
        steps=5,
    )
    for name, found, true in (("image", found_image, image), ("filters", found_filt, filt)):
        print(f"{name}: relative error {numpy.linalg.norm(found - true) / numpy.linalg.norm(true):.1e} on {engine}")


if __name__ == "__main__":
    main()
