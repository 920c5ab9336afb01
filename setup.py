from pathlib import Path

from setuptools import find_packages, setup

CODE = find_packages(include=["visuomotor*", "terra_jax*", "uvt_jax*"])
# configs/ and launch/ install under names of our own, so that they cannot shadow a user's packages.
PRESETS = ["visuomotor_configs", *(f"visuomotor_configs.{name}" for name in find_packages("configs"))]

setup(
    name="visuomotor",
    version="0.4.0",
    description="A JAX stack for pretraining robot models on RLDS, LeRobot and video, read in place",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=[*CODE, *PRESETS, "visuomotor_launch"],
    package_dir={"visuomotor_configs": "configs", "visuomotor_launch": "launch"},
    package_data={
        "visuomotor": ["py.typed", "report/*.html", "sim/sample/*"],
        "visuomotor_launch": ["*.sh", "Dockerfile"],
        "terra_jax": ["py.typed"],
        "uvt_jax": ["py.typed"],
    },
    install_requires=[
        "array-record>=0.8",
        "av>=18",
        "cachetools>=5",
        "chex>=0.1.90",
        "etils[epath]>=1.12",
        "filelock>=3.16",
        "flax>=0.12",
        "gcsfs>=2025.9",
        "google-crc32c>=1.7",
        "grain>=0.2.12",
        "huggingface-hub>=1.0",
        "humanize>=4",
        "jax>=0.10.2",
        "jaxtyping>=0.3",
        "jinja2>=3.1",
        "joblib>=1.4",
        "matplotlib>=3.9",
        "ml-collections>=1.1",
        "msgpack>=1.0",
        "numpy>=2.0",
        "opencv-python-headless>=4.10",
        "optax>=0.2.6",
        "orbax-checkpoint>=0.12",
        "pillow>=10",
        "protobuf>=5",
        "pyarrow>=18",
        "pydantic>=2.12",
        "safetensors>=0.6",
        "scikit-learn>=1.5",
        "scipy>=1.13",
        "simplejpeg>=1.8",
        "tensorboardX>=2.6.4",
        "tensorflow-datasets>=4.9.9",
        "tokenizers>=0.22,<1",  # Version 1 has another API, which transformers does not support.
        "tqdm>=4.66",
        "universal-pathlib>=0.3.4",
        "websockets>=15",
    ],
    extras_require={
        "cuda": ["jax[cuda13]"],
        "s3": ["s3fs>=2025.9"],  # An extra, because it pins botocore.
        "sim": ["metaworld>=3.1.2,<4"],
        "tpu": ["jax[tpu]"],
        "wandb": ["wandb>=0.22"],
        "test": ["gcp-storage-emulator", "hypothesis", "pytest", "pytest-xdist", "wandb>=0.22"],
        "lint": ["import-linter", "mypy", "ruff"],
        "parity": ["pytest", "tensorflow-cpu", "transformers"],
    },
    entry_points={
        "console_scripts": ["visuomotor = visuomotor.cli:main"],
        "visuomotor.presets": ["builtin = visuomotor_configs"],
        "visuomotor.systems": [
            "terra = terra_jax",
            "lapa = terra_jax",
            "univla = terra_jax",
            "policy = visuomotor.policy",
            "uvt_vae = uvt_jax",
        ],
        "visuomotor.targets": [
            "actions = visuomotor.policy.labels:ACTIONS",
            "aux_codes = visuomotor.policy.labels:AUXILIARY_CODES",
            "aux_latent = visuomotor.policy.labels:AUXILIARY_LATENT",
            "terra = terra_jax.policy:KIND",
            "uvt = uvt_jax.labelling:KIND",
        ],
        "visuomotor.importers": ["univla = terra_jax.baselines.univla_import:import_univla"],
        "visuomotor.reproductions": [
            "terra = terra_jax.reproduction:reproduce",
            "uvt = uvt_jax.reproduction:with_regression",
            "uvt_flow = uvt_jax.reproduction:with_flow",
        ],
    },
)
