"""Gated DeltaNet, a recurrence with one state for each sequence."""
