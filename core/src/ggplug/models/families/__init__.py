"""One module for each family of models, with its `ggplug_architectures` hook."""
