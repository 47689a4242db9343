"""Turns a graph into a program, in passes: place, split, plan memory, compile."""

from ggplug.scheduler.memory import scratch_for
from ggplug.scheduler.place import Preferences
from ggplug.scheduler.plan import Plan, make_plan, variant_for
from ggplug.scheduler.program import Program

__all__ = ["Plan", "Preferences", "Program", "make_plan", "scratch_for", "variant_for"]
