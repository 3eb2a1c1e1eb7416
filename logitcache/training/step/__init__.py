"""One training step: the student's losses, and the change of its weights."""
