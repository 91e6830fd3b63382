"""The verdict on training that stopped being finite."""

from __future__ import annotations

from colabguard.diagnosis.draft import Draft
from colabguard.model.findings import Circumstances, NonFinite
from colabguard.model.units import as_sentence

ARRIVALS = {
    "loss": (
        "the loss is not finite, although the weights are",
        "Look for an empty batch or mask, and for a log or a division at 0 in the loss.",
    ),
    "batch": (
        "the batch held a value that is not finite",
        "Find and fill or drop the missing values in the data.",
    ),
    "forward": (
        "it arrived in forward",
        "Look for an overflow, or a division, log or root at the edge of its range.",
    ),
    "gradient": (
        "it arrived in a gradient, while the loss was finite",
        "Look for sqrt, log, pow or a division at or below 0. "
        "Masking the result afterwards does not mask its gradient.",
    ),
    "update": (
        "it arrived in the update, while the gradient was finite",
        "Check the learning rate and the optimizer's `eps`.",
    ),
}
_LARGE_INPUT = 10


def stopped(found: NonFinite) -> Draft:
    draft, around = Draft("nonfinite", "Stopped at a value that is not finite"), found.circumstances
    draft.observations.append(f"{as_sentence(str(found))}.")
    if around.ignored_labels and found.arrived in ("loss", "forward"):
        draft.because(
            "all-labels-ignored",
            f"every label in `{around.ignored_labels}` is -100, the index to ignore, so the loss is 0 / 0",
            "Check the masking of the labels: truncation may have cut off the answer.",
        )
    elif around.grew and found.arrived != "batch":
        _diverged(draft, around)
    elif found.arrived == "loss" and around.was_skipped:
        draft.because(
            "nonfinite-loss",
            "the forward pass is not finite, probably from an overflow in fp16, "
            "and GradScaler skips every step",
            "Use bfloat16 if the GPU has it, or compute the part that overflows in float32.",
        )
    else:
        draft.because(f"nonfinite-{found.arrived}", *ARRIVALS[found.arrived])
    return draft


def _diverged(draft: Draft, around: Circumstances) -> None:
    rates = " and ".join(f"{rate:.3g}" for rate in around.learning_rates[-3:])
    facts = [
        f"the loss grew from {around.grew[0]:.3g} to {around.grew[1]:.3g}",
        f"with a learning rate of {rates}" if rates else "",
        f"and inputs as large as {around.input_scale:.3g}" if around.input_scale else "",
    ]
    is_large = (around.input_scale or 0) > _LARGE_INPUT
    advice = (
        "Scale the inputs to about 1, or lower the learning rate."
        if is_large
        else "Lower the learning rate, or clip the gradients."
    )
    draft.because("diverged", f"training diverged: {' '.join(filter(None, facts))}", advice)
