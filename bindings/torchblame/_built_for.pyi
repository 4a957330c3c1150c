# The module is written by the build.
TORCH_VERSION: str
CXX11_ABI: int
