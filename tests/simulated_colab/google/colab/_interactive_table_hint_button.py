"""A frame is shown with a button, which calls back into the kernel that showed it."""

from google.colab import output
from IPython import get_ipython


def _with_button(frame):
    output.register_callback("convertToInteractive", lambda: frame)
    return f"{frame.to_html()}<button></button>"


def _formatter():
    return get_ipython().display_formatter.formatters["text/html"]


def enable():
    for module in ("pandas", "pandas.core.frame"):
        _formatter().for_type_by_name(module, "DataFrame", _with_button)


def _disable_df_interactive_hint_formatter():
    for module in ("pandas", "pandas.core.frame"):
        _formatter().pop(f"{module}.DataFrame", None)
