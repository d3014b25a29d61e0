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
  - Guides:
      - The whole step: step.md
      - Use it with your trainer: trainers.md
      - Padded batches: padding.md
      - Budgets and plans: budgets.md
      - Slicing: slicing.md
      - Attention and fused kernels: attention.md
      - Control flow: control_flow.md
      - Reports: reports.md
      - Checkpoints and policies: checkpoints.md
      - Loops and chains: loops.md
      - Flax and Equinox: flax.md
      - Custom gradients: custom_vjp.md
      - Layers: layers.md
      - Precision: precision.md
      - Accelerators and sharding: accelerators.md
      - Models: models.md
      - The train command: training.md
      - From JAX or PyTorch: migration.md
  - Reference:
      - Limits: limits.md
      - API: api.md
      - Parity with PyTorch: parity.md
      - Benchmarks: benchmarks.md
      - Planner results: results.md
      - Architecture: architecture.md
