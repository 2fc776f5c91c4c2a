# conda-forge has a CPU-only torch; PyPI's brings gigabytes of CUDA libraries. postBuild installs the rest.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - pip
