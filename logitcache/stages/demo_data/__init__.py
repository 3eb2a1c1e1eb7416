"""A small part of Fashion-MNIST for the demo. CREDIT.txt has its origin and licence."""
