"""Private names of Lightning."""

METRICS_BY_ID = "_metric_attributes"  # an attribute of a LightningModule
