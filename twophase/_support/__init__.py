"""Messages, warning classes, parallel runs, plot axes and summaries."""
