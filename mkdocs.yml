site_name: dahuber_jax
site_description: Tuning-free Huber estimation in JAX
strict: true
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pycon
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: public
            heading_level: 3
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start here: index.md
  - Questions:
      - A mean: mean.md
      - Two groups, or many tests: comparisons.md
      - A regression: regression.md
      - Intervals and tests: inference.md
      - Selecting variables: lasso.md
      - A covariance: covariance.md
      - A tail: tails.md
      - Training a model: training.md
      - A simulation study: simulation.md
  - Using it:
      - Data and scikit-learn: data.md
      - Formulas: formulas.md
      - Batches and gradients: jax.md
      - GPUs: gpu.md
      - Moving from another package: migrating.md
  - Reference:
      - Interface: reference.md
      - The equations: method.md
      - Precision, statuses and limits: limits.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
