from setuptools import find_packages, setup

setup(
    packages=sorted({*find_packages(include=["ktg_fast*"]), "ktg_fast.kernels"}),
    # A top-level package named `kernels` would shadow Hugging Face's.
    package_dir={"ktg_fast": "ktg_fast", "ktg_fast.kernels": "kernels"},
    package_data={"ktg_fast": ["py.typed", "*.pyi"], "ktg_fast.reporting": ["*.html"]},
)
