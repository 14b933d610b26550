"""The oldest Triton that can compile the kernels."""

from importlib.util import find_spec

from torch.torch_version import TorchVersion

MIN_VERSION = "3.6"


def require_triton() -> None:
    """Raise ImportError unless Triton `MIN_VERSION` or later is installed."""
    requirement = f"the Triton back end needs triton (on Ascend, triton-ascend) {MIN_VERSION} or later"
    if find_spec("triton") is None:
        raise ImportError(f"{requirement}, but none is installed")
    import triton

    if TorchVersion(triton.__version__) < f"{MIN_VERSION}.dev0":
        raise ImportError(f"{requirement}, but version {triton.__version__} is installed")
