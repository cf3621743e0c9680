"""Turns evidence into a verdict, as pure functions of files."""
