"""Speed, memory and quality, each beside its baseline in one run. See docs/performance.md."""
