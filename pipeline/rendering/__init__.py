"""HTML pages, text tables and CSV cells, in which user-supplied text is escaped."""
