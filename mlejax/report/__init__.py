"""Text, tables, plots and saved files, from records."""
