"""Warning classes, parallel runs, plot axes, tables and files."""
