"""The HTTP server: three chat APIs over one path, and a view of the pipeline."""
