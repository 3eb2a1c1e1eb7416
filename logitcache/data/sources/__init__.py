"""One file for each kind of source: a folder, an archive, a list, a Python sequence."""
