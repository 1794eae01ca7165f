"""The parts of sanitize.py."""
