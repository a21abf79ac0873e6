"""Listing of the subjects in a DATA directory and of the paths of their recordings."""
