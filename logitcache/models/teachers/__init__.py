"""Makes teachers, runs them, and proves that they are a cache's."""
