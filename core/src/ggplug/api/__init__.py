"""What `import ggplug` gives: `load`, `Model` and `Reply`."""
