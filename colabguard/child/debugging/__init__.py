"""Child process: IPython's debugger, after an exception or in a replay."""
