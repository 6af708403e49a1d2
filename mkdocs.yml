site_name: ssl-framework
site_description: Self-supervised pretraining of image encoders on PyTorch Lightning

nav:
  - index.md
  - tutorial.md
  - How-to guides:
      - how-to/learn.md
      - how-to/segment.md
      - how-to/anomalies.md
      - how-to/regress.md
      - how-to/distil.md
      - how-to/adapt.md
      - how-to/pretrain.md
      - how-to/evaluate.md
      - how-to/robustness.md
      - how-to/audit.md
      - how-to/diagnose.md
      - how-to/search.md
      - how-to/export.md
      - how-to/detectors.md
      - how-to/resume.md
      - how-to/speed.md
      - how-to/scale.md
      - how-to/track.md
      - how-to/python.md
      - how-to/write-a-method.md
      - how-to/atari.md
  - Reference:
      - reference/commands.md
      - reference/recipes.md
      - reference/runs.md
      - reference/callbacks.md
      - reference/devices.md
      - reference/sources.md
      - reference/splits.md
      - reference/images.md
      - reference/masks.md
      - reference/methods.md
      - reference/encoders.md
      - reference/views.md
      - reference/agent.md
      - reference/scores.md
      - reference/findings.md
      - reference/rrm.md
      - reference/files.md
      - compatibility.md
      - API:
          - api/functions.md
          - api/methods.md
          - api/parts.md
          - api/data.md
          - api/callbacks.md
          - api/evaluation.md
          - api/agents.md
  - Explanation:
      - results.md
      - explanation/learning.md
      - explanation/groups.md
      - explanation/verdict.md
      - explanation/objectives.md
      - explanation/data-checks.md
      - explanation/rrm.md
      - explanation/input-pipeline.md
      - architecture.md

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
            extensions: [scripts/griffe_options.py]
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
