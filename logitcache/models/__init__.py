"""Loading models, matching their classes to the data's, running teachers, and exporting students."""
