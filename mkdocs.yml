site_name: jaxckpt
site_description: Fit a JAX or Flax training step in the memory that you name, with the same results.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Quick start: index.md
  - The planner:
      - The whole step: step.md
      - Frameworks and trainers: trainers.md
      - Budgets, plans and reports: budgets.md
      - Slicing and control flow: slicing.md
      - Attention: attention.md
      - Padded batches: padding.md
      - Accelerators: accelerators.md
      - The command line: commands.md
  - Building blocks:
      - Checkpoints and loops: checkpoints.md
      - Layers and precision: layers.md
      - Models: models.md
      - From JAX or PyTorch: migration.md
  - Reference:
      - Limits: limits.md
      - API: api.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
