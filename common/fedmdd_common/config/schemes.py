"""The schemes that partition a cohort into sites. The command line imports this before any heavy library."""

from typing import Literal

# "site" takes each subject's site from the table.
PartitionScheme = Literal["iid", "label-skew", "size-skew", "modality-skew", "site"]
