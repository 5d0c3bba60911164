site_name: twophase
site_description: Design and analysis of two-phase studies, on statsmodels
theme:
  name: readthedocs
nav:
  - index.md
  - choosing.md
  - Designs:
      - guides/case-cohort.md
      - guides/nested-case-control.md
      - guides/case-control.md
      - guides/stratified-and-bernoulli.md
      - guides/goodness-of-fit.md
      - guides/residual-extremes.md
      - guides/longitudinal.md
  - Analysis:
      - guides/small-studies.md
      - guides/competing-risks-and-curves.md
      - guides/evaluation.md
      - guides/added-value.md
      - guides/failed-assays-and-raking.md
      - guides/imputation.md
      - guides/sieve.md
      - guides/diagnostics.md
      - guides/own-estimators.md
  - Planning:
      - guides/planning.md
      - guides/simulation.md
  - Reference:
      - formulas.md
      - inputs.md
      - from-r.md
      - reference/designs.md
      - reference/models.md
      - reference/results.md
      - reference/evaluation.md
      - reference/planning.md
      - reference/data-and-warnings.md
  - Mathematics:
      - mathematics/designs-and-cox.md
      - mathematics/small-samples.md
      - mathematics/nested.md
      - mathematics/glm-and-adjustment.md
      - mathematics/evaluation.md
      - mathematics/sieve.md
      - mathematics/longitudinal.md
      - mathematics/imputation.md
      - mathematics/planning.md
  - Validation:
      - validation/whole-library.md
      - validation/weighted.md
      - validation/cox.md
      - validation/nested.md
      - validation/glm-and-adjustment.md
      - validation/evaluation.md
      - validation/sieve.md
      - validation/longitudinal.md
      - validation/imputation.md
      - validation/planning.md
      - papers.md
  - Project:
      - performance.md
      - contributing.md
      - changelog.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - admonition
  - pymdownx.arithmatex:
      generic: true
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            heading_level: 2
