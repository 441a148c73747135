"""Which devices are GPUs. The server's accounts and the clients' summaries share the answer."""


def is_gpu_driver(driver: str) -> bool:
    """Vendors name them so: nvidia.com/gpu, amd.com/gpu, gpu.nvidia.com, gpu.intel.com."""
    return "gpu" in driver.lower()
