"""Which of a model's outputs stands for which of the data's classes."""
