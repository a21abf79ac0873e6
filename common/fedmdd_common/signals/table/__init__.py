"""Numeric columns of the subject table: clinical covariates, or a consortium's own features."""

from fedmdd_common.signals.signal import Inventory, Signal
from fedmdd_common.signals.table.columns import (
    TableSettings,
    extract_table_row,
    get_feature_names,
    list_matching_columns,
)

TABLE = Signal(
    name="table",
    title="table values",
    settings_class=TableSettings,
    column="table",
    get_feature_names=get_feature_names,
    get_frame_count=lambda settings: 1,
    encoder="linear",
    extract_from_table=extract_table_row,
    get_feature_groups=lambda feature_name: [(feature_name.partition(": ")[2], None)],
    inventory=Inventory(settings_key="found", list_columns=list_matching_columns),
)
