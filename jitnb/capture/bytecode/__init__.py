"""Code objects in, instructions of our own out, and the stack machine that runs them. None of it needs torch."""
