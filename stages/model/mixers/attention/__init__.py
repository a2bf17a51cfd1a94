"""Full and sliding attention, over keys and values in blocks."""
