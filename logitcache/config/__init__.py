"""Typed settings, and the presets and overrides they are built from."""
