"""Which views make up each step."""
