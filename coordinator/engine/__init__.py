"""The core that decides each Step, and the runner thread that owns it."""
