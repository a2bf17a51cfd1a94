"""Model files. Each format gives a spec and tensors by canonical name; its quirks stop here."""
