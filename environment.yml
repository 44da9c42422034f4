# The libraries are listed in pyproject.toml, and their versions in constraints.txt.
name: fmlab
channels:
  - conda-forge
dependencies:
  - python=3.15
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[dev]
