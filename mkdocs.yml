site_name: ssl-framework
site_description: Self-supervised pretraining of image encoders on PyTorch Lightning

nav:
  - index.md
  - python.md
  - Training:
      - distillation.md
      - adapting.md
      - data.md
      - methods.md
      - recipes.md
      - callbacks.md
      - resuming.md
      - scaling.md
      - wandb.md
      - atari.md
      - writing-a-method.md
  - Using an encoder:
      - encoders.md
      - evaluation.md
      - robustness.md
      - diagnosis.md
      - rrm.md
  - The project:
      - results.md
      - performance.md
      - architecture.md
      - compatibility.md
  - API reference:
      - api/functions.md
      - api/methods.md
      - api/parts.md
      - api/data.md
      - api/callbacks.md
      - api/evaluation.md
      - api/agents.md

theme:
  name: readthedocs

markdown_extensions:
  - tables
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "!^on_", "!^(setup|teardown|state_dict|load_state_dict)$"]
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_bases: true
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
