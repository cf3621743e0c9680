"""The Python processes inside a rank that is a wrapper, as its supervisor sees them."""
