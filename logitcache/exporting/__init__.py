"""Turns a model into a file for another runtime, in float or int8, and measures such files."""
