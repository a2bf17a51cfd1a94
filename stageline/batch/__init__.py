"""Batch jobs: a file or a Ray Dataset of prompts, answered row by row."""
