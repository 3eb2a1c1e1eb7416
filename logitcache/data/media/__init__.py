"""From a sample's verified bytes to its pixels or sound."""
