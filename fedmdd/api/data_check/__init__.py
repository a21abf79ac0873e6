"""Checking a directory of recordings, and showing the result as text or as a page."""
