# `make hooks` installs these. They use the tools in .venv, so they agree with `make lint`.
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
        stages: [pre-commit]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
        stages: [pre-commit]
      - id: lint
        name: ruff and mypy on the whole project
        entry: make lint
        language: system
        pass_filenames: false
        stages: [pre-push]
