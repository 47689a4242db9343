"""How models write tool calls. Most formats are derived from the template; the others are files."""
