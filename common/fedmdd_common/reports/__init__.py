"""Rendering of reports and dashboard views: `charts` builds figures, and `rendering` puts them on a page."""
