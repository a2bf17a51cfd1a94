"""Stages as Ray actors. Nothing else imports Ray."""
