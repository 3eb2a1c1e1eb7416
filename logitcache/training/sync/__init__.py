"""How ranks share what they learn."""
