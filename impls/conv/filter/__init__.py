"""Filters: one set of taps over an array, or over each channel of an image."""
