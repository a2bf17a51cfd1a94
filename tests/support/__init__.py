"""Models, files and stand-ins that the tests make for themselves."""
