"""A mixer that the product has never heard of, with states like none of its own.

A token's input is projected to a few values. Its output is the sum of three things:

    "recent"   the mean of the last RATE inputs, which are kept in a window
    "pooled"   the mean of one entry for each whole group of RATE tokens, kept in blocks
    "fading"   if the config asks for it, a fading sum of all inputs, kept in a slot
"""
