"""Text: tokenizers, chat, grammars, and a reply's text as its tokens arrive."""
