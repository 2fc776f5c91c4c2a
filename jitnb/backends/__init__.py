"""The back ends, which turn the loop IR into something that Python can call."""
