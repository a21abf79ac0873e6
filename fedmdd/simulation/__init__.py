"""Federations on one machine, made by splitting one directory of recordings."""
