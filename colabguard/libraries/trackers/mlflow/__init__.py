"""MLflow."""

PACKAGES = ("mlflow",)
