"""Kernels for sm_90a: TMA loads feeding wgmma."""
