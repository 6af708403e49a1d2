# The hooks run the tools in .venv, so they are the versions that `make lint` uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^ssl_framework/.*\.py$
        pass_filenames: false
      - id: import-layers
        name: import layers
        entry: .venv/bin/lint-imports --no-cache
        language: system
        files: ^ssl_framework/.*\.py$
        pass_filenames: false
