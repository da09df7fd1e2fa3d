"""One reader for each file format. Files are parsed as data, and a malformed one raises ValueError."""
