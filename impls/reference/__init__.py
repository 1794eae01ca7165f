"""NumPy implementations for the CPU engine, written to be read. They are the oracle for all others."""
