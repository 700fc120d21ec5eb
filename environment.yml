# conda env create -f environment.yml
# conda-forge's torch comes with CUDA only where there is an NVIDIA GPU. The other dependencies are listed
# once, in pyproject.toml.
name: rlvr-kit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch>=2.11
  - pip
  - pip:
      - --editable .
