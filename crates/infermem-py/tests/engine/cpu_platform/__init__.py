"""A vLLM platform for tests, which runs a real engine on any CPU.

vLLM's wheel has no CPU kernels, so this one brings its own, in plain PyTorch. It is slow, and it
only decodes greedily.
"""


def register() -> str:
    """vLLM calls this entry point while it is still being imported, so it only names the class."""
    return "cpu_platform.platform.TorchPlatform"
