"""The contract of the methods, and the parts that they share."""
