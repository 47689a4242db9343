from plugins.wgpu.fixtures import adapter, cache_home, edit_kernels, gpu, runtime  # noqa: F401
