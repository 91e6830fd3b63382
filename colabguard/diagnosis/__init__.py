"""Pure: Evidence in, Report out."""
