"""The reference deconvolution: a convolution's products, in which each tap's two boxes trade places."""

from .conv import Convolution


class Deconvolution(Convolution):
    name = "reference:deconv"
    kind = "deconvolution"
