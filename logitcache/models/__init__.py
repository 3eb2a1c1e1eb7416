"""Loading models, matching their classes to the data's, running teachers, and writing model folders."""
