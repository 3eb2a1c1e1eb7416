"""Gives a convolutional network fewer channels."""
