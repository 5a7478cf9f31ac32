name: tensorcore
channels:
  - conda-forge
dependencies:
  - python>=3.12,<3.15
  - pip
  - pip:
      # conda-forge's numba-cuda can be too old. For a driver older than CUDA 13, write cu12.
      - --editable .[cu13,demo,sass,test]
