"""Finding, hashing and decoding the user's images."""
