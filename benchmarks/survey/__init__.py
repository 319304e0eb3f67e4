"""The parts of everything.py: a table of ops and one of entry points, how each is timed, and the report."""
