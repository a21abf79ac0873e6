"""The functions and classes of the Python API that need no simulation."""
