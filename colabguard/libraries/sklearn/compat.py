"""Private names of scikit-learn."""

FIT_ONE_CANDIDATE = "sklearn.model_selection._validation", "_fit_and_score"  # its module and its name
