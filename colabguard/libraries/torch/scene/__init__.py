"""Describe what torch was doing at a failure: its tensors, modules, batches and memory."""
