"""The one path from images, seeds and a recipe to views, and from records to targets."""
