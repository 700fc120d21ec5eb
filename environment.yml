# conda env create -f environment.yml
# The dependencies are listed once, in pyproject.toml. On Linux this takes torch's CUDA build, of several GB;
# without a GPU, `python start.py` downloads far less. conda-forge's own torch is smaller, but it brings a
# NumPy built on MKL, which does not load in the code sandbox.
name: rlvr-kit
channels:
  - conda-forge
  - nodefaults
dependencies:
  # The version that the tests run on. Left open, conda takes the newest, for which wheels come late.
  - python=3.11
  - pip
  - pip:
      - --editable .
