"""From a file or a table to rows."""
