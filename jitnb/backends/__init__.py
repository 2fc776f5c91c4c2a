"""Loop IR in, something callable out."""
