"""The description of a cohort for a paper: the flow of subjects, Table 1, equipment and confounds.

Each site computes the statistics in the module `sums`. The module `records` builds the description from their
total over the sites, or from those of one directory.
"""
