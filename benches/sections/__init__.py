"""One module for each subject of docs/speed.md. A section measures, and returns Markdown."""
