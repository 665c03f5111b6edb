"""Show text and tables to people, in a terminal or a page."""
