"""Grouped matmul: the GEMMs of this folder's neighbours, with sizes that they read on the device."""
