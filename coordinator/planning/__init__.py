"""Which layers go on which device. Pure functions of headers, settings and a survey."""
