"""The catch-all deconvolution: the catch-all convolution's kernels, with another geometry."""

from .conv import Convolution


class Deconvolution(Convolution):
    name = "generic:deconv"
    kind = "deconvolution"
    geometry = "DeconvGeometry", "generic/deconv.cuh"
