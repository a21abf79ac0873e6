"""Adjusted effect sizes of biomarkers and table columns, from sums over sites."""
