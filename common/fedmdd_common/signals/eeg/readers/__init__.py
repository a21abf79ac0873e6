"""Readers of EEG file formats. Each error message continues a sentence that starts with the file name."""
