from setuptools import setup

PARTS = [
    "bench",
    "cli",
    "data",
    "engine",
    "graph",
    "kernels",
    "loss",
    "loss.terms",
    "models",
    "reporting",
    "resolving",
    "searching",
    "training",
]

setup(
    packages=["ktg_fast", *(f"ktg_fast.{part}" for part in PARTS)],
    # A top-level package named `kernels` would shadow Hugging Face's.
    package_dir={"ktg_fast": "ktg_fast", "ktg_fast.kernels": "kernels"},
    package_data={"ktg_fast": ["py.typed", "*.pyi"], "ktg_fast.reporting": ["*.html"]},
)
