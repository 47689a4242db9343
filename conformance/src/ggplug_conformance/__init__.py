"""Checks a ggplug backend against float64 NumPy.

The public surface is the commands, the `conformance` fixture and the JSON report. The modules are
internal. This one imports nothing, since pytest loads it on every start.
"""
