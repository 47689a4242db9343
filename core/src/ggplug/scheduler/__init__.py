"""Turns a graph into a program, in passes: place, split, plan memory, compile."""

from ggplug.scheduler.place import Wishes
from ggplug.scheduler.plan import Plan, make_plan
from ggplug.scheduler.program import Program

__all__ = ["Plan", "Program", "Wishes", "make_plan"]
