"""`fedmdd node console`: a hospital's web pages, which call the same functions as its commands."""
