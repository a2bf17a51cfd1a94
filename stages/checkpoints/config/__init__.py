"""From a model's settings, in any format, to a spec."""
