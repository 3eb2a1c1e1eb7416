"""Files of rows: their formats, their columns of labels, and the images that they name."""
