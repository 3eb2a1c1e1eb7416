"""What the records say about the teacher and the labels, and the page that shows it."""
