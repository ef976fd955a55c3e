site_name: qdp_jax
site_description: Quantum encoders, circuits and kernels for JAX
site_dir: build/site
# So that the pages can be opened from disk.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__
extra_css: [site/wide.css]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, examples, qdp_jax]
hooks: [docs/site/outside_pages.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Installing: install.md
  - Tutorial: tutorial.md
  - Examples: examples.md
  - Recipes: recipes.md
  - Guides:
      - Encodings: encodings.md
      - Circuits and readout: circuits.md
      - Shots and noise: noise.md
      - The CPU engine: cpu.md
      - Kernel matrices: fidelity.md
      - Data and loading: data.md
      - Uploading: upload.md
      - API overview: api.md
      - Many devices: devices.md
      - Command line: cli.md
  - Other libraries:
      - PennyLane: pennylane.md
      - Qiskit: qiskit.md
      - scikit-learn: sklearn.md
      - PyTorch, CuPy and presets: frameworks.md
      - Mahout QDP: mahout.md
  - Reference:
      - reference/encoders.md
      - reference/circuits.md
      - reference/kernels.md
      - reference/data.md
      - reference/torch.md
      - reference/presets.md
      - reference/mahout.md
  - Performance: performance.md
  - Architecture: architecture.md
  - Contributing: contributing.md
  - Changelog: changelog.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            extensions: [docs/site/docstrings.py]
            filters: ["!^_", "!^tree_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
