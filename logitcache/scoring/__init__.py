"""Runs a frozen model on whole images, and judges its answers."""
