"""The cache on disk, as docs/format.md describes it. Nothing here imports torch or decodes an image."""
