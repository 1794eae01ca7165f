"""Classifies images with ResNet-50. It needs no PyTorch: CuPy on a GPU, and NumPy where there is none."""

import argparse
import itertools
import sys
from pathlib import Path

import numpy
from network import BadInput, Constant, Network, Weights, add_model_options, default_dtype
from numpy.typing import NDArray
from PIL import Image, ImageOps

import prims
from prims import Memory, MemoryDesc, post_ops

MODEL = "timm/resnet50.a1_in1k"
# How that model's images were prepared.
SIZE, CROP = 224, 0.95
MEAN, DEVIATION = numpy.float32([0.485, 0.456, 0.406]), numpy.float32([0.229, 0.224, 0.225])
BATCH_NORM_EPS = 1e-5
RELU = post_ops.Eltwise("relu")


class ResNet:
    """A bottleneck ResNet for images of one shape. `weights` has timm's names, and decides the depth and widths."""

    def __init__(self, weights: Weights, shape: tuple[int, ...], engine: prims.Engine, dtype: str) -> None:
        self.weights, self.dtype, self.network = weights, dtype, Network(engine)
        self.images = Memory.empty(MemoryDesc(shape, dtype, "nhwc"), engine)

        x = self._convolve(self.images, "conv1", "bn1", stride=2)
        x = self.network.add(prims.Pooling(x.desc, "max", 3, stride=2, padding=1), src=x)
        for stage in range(1, 5):
            for index in itertools.count():
                if index and f"layer{stage}.{index}.conv1.weight" not in weights:
                    break
                x = self._bottleneck(x, f"layer{stage}.{index}", stride=2 if stage > 1 and index == 0 else 1)
        x = self.network.add(prims.Pooling(x.desc, "avg_include_padding", x.desc.dims[2:]), src=x)

        matrix, bias = (
            Constant(weights["fc.weight"][..., None, None], dtype, "any"),
            Constant(weights["fc.bias"], "f32"),
        )
        classifier = prims.InnerProduct(x.desc, matrix.desc, bias.desc, dst_dtype="f32")
        self.logits = self.network.add(classifier, src=x, weights=matrix, bias=bias)

    def __call__(self, images: NDArray) -> NDArray:
        """The logits of normalized images [N, 3, H, W]."""
        self.images.assign(images.astype(self.images.desc.dtype.numpy))
        self.network.run()
        return self.logits.to_numpy().copy()

    def _bottleneck(self, x: Memory, name: str, stride: int) -> Memory:
        narrow = self._convolve(x, f"{name}.conv1", f"{name}.bn1")
        filtered = self._convolve(narrow, f"{name}.conv2", f"{name}.bn2", stride=stride)
        skip = x
        if f"{name}.downsample.0.weight" in self.weights:
            skip = self._convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride=stride, relu=False)
            self.network.release(x)
        result = self._convolve(filtered, f"{name}.conv3", f"{name}.bn3", skip=skip)
        self.network.release(filtered, narrow)
        return result

    def _convolve(
        self, x: Memory, conv: str, norm: str, *, stride: int = 1, skip: Memory | None = None, relu: bool = True
    ) -> Memory:
        """A convolution, its batch norm, the skip and the ReLU as one primitive. The result overwrites the skip."""
        folded, shift = fold_batch_norm(self.weights, conv, norm)
        filters, bias = Constant(folded, self.dtype, "any"), Constant(shift, "f32")
        op = prims.Convolution(x.desc, filters.desc, bias.desc, stride=stride, padding=folded.shape[-1] // 2)
        fused = [post_ops.Binary("add", skip.desc, name="skip")] if skip else []
        operands = {"skip": skip, "dst": skip} if skip else {}
        return self.network.add(op, *fused, *[RELU] * relu, src=x, weights=filters, bias=bias, **operands)


def fold_batch_norm(weights: Weights, conv: str, norm: str) -> tuple[NDArray, NDArray]:
    """The filters and bias of one convolution that equals `conv` followed by `norm`."""
    scale = weights[f"{norm}.weight"] / numpy.sqrt(weights[f"{norm}.running_var"] + BATCH_NORM_EPS)
    bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
    return weights[f"{conv}.weight"] * scale[:, None, None, None], bias


def read_image(path: Path) -> NDArray:
    """The middle of the picture, as normalized values [3, SIZE, SIZE]."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise BadInput(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from None
    side = min(image.size) * CROP
    left, top = ((length - side) / 2 for length in image.size)
    image = image.resize((SIZE, SIZE), Image.Resampling.BICUBIC, box=(left, top, left + side, top + side))
    return ((numpy.asarray(image, numpy.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def read_labels(path: Path | None, classes: int) -> list[str]:
    if path is None:
        return [f"class {index}" for index in range(classes)]
    try:
        labels = path.read_text(encoding="utf-8").splitlines()
    except (OSError, UnicodeError) as error:
        raise BadInput(f"cannot read the labels {path}: {error}") from None
    if len(labels) != classes:
        raise BadInput(f"{path} has {len(labels)} lines, but the model has {classes} classes")
    return labels


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path, help="they run as one batch")
    parser.add_argument("--labels", type=Path, help="a text file with a line for each class")
    add_model_options(parser, MODEL)
    options = parser.parse_args(arguments)
    try:
        engine = prims.Engine(options.engine)
        images = numpy.stack([read_image(path) for path in options.images])
        weights = Weights.load(options.model)
        labels = read_labels(options.labels, len(weights["fc.bias"]))
        logits = ResNet(weights, images.shape, engine, options.dtype or default_dtype(engine))(images)
    except (BadInput, prims.Error) as error:
        sys.exit(f"error: {error}")
    for path, probabilities in zip(options.images, prims.ops.softmax(logits), strict=True):
        print(path)
        for index in numpy.argsort(-probabilities)[:5]:
            print(f"  {probabilities[index]:6.1%}  {labels[index]}")


if __name__ == "__main__":
    main()
