site_name: gridkit
site_description: Gridding and sparse-convolution kernels for PyTorch, built for your GPU and tested on it
strict: true
hooks: [docs/hooks.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, gridkit]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            filters: ["!^_", "!^forward$", "!^extra_repr$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            heading_level: 3

nav:
  - Home: index.md
  - Tutorials:
      - A scan to a U-Net: tutorials/unet.md
      - An old extension: tutorials/old-extension.md
  - Installing:
      - installing.md
      - selftest.md
      - rebuilding.md
      - clusters.md
      - portable-wheel.md
  - Networks:
      - operators.md
      - sparse.md
      - graphed.md
      - onnx.md
      - Other libraries' models:
          - Overview and GRNet: migration.md
          - spconv.md
          - minkowski.md
          - torchsparse.md
          - flexgemm.md
  - Other extensions:
      - troubleshooting.md
      - extensions.md
      - repairs.md
      - check.md
      - check-op.md
      - wrong-results.md
  - Reference:
      - reference/grid.md
      - reference/sparse.md
      - reference/testing.md
      - reference/compat.md
      - reference/commands.md
      - settings.md
      - glossary.md
      - performance.md
      - status.md
      - changelog.md
      - Licence: licence.md
  - Developing:
      - contributing.md
      - architecture.md
      - kernels.md
      - diagnoses.md
      - testing.md
