import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
VERSION = re.search(r'__version__ = "(.+)"', (ROOT / "src/transformers_fa2/__init__.py").read_text("utf-8")).group(1)

extras = {
    "flash-attn": ["flash-attn>=2.8.3,<3"],
    "finetune": ["accelerate", "datasets", "matplotlib", "peft<0.23", "trl"],
    "testing": [
        "bitsandbytes",
        "build",
        "compressed-tensors",
        "lm-eval",
        "parameterized",
        "pytest",
        "pytest-xdist",
        "sentence-transformers",
        "transformers[serving]",
    ],
    "quality": ["mypy==2.5.0", "ruff==0.17.8"],
}
extras["dev"] = extras["finetune"] + extras["testing"] + extras["quality"]

setup(
    name="transformers-fa2",
    version=VERSION,
    description="FlashAttention-2 for transformers, with nothing to build",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    package_dir={"": "src"},
    packages=find_packages("src"),
    package_data={"transformers_fa2": ["py.typed", "cli/bootstrap/sitecustomize.py"]},
    python_requires=">=3.11",
    # The Makefile tests the lower bounds, but for those of torch and Triton, which are what the GPU tests ran on.
    install_requires=[
        "cuda-bindings>=12.9; platform_system == 'Linux'",
        "jinja2>=3.1",
        "numpy>=2.0",
        "psutil>=6.0",
        "rich>=14.0",
        "safetensors>=0.8",
        "torch>=2.11",
        "transformers>=5.17,<5.28",
        "triton>=3.6,<3.10; platform_system == 'Linux'",
        "typer>=0.20",
        "wrapt>=1.17",
    ],
    extras_require=extras,
    entry_points={"console_scripts": ["transformers-fa2=transformers_fa2.cli:main"]},
)
