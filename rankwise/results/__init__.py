"""The run directory: every path and file format has its one owner here."""
