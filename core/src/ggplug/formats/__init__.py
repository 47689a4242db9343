"""Reads and writes GGUF and safetensors files, and their block formats."""
