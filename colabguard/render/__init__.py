"""Pure: a Report, or the progress of a run, as text, HTML or Markdown."""
