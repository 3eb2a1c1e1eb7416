"""One file for each form in which a model is read or written, and their helpers."""
