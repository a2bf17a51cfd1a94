"""Text: tokenizers, chat templates, and a reply's text as its tokens arrive."""
