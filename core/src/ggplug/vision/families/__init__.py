"""One file for each projector type."""
