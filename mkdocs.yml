site_name: mlejax
site_description: Maximum likelihood on JAX

theme:
  name: readthedocs

nav:
  - Home: index.md
  - Models:
      - Guide: guide.md
      - Rules for a likelihood: likelihoods.md
      - Data: data.md
      - Formulas: formulas.md
      - Densities: densities.md
      - Exponential families: families.md
      - Random and absorbed effects: effects.md
      - Penalties, two-step estimators and GMM: estimators.md
      - Coming from statsmodels, R and Stata: migrating.md
  - Recipes:
      - Common models: recipes.md
      - Survival models: survival.md
      - Choice models: choice-models.md
      - State-space and ODE models: dynamic-models.md
      - Differential expression: differential-expression.md
  - Results:
      - Statuses: verdicts.md
      - Inference: inference.md
      - Prediction: prediction.md
      - Profiles: profiles.md
      - Coverage: coverage.md
      - Tables, plots and files: reports.md
  - At scale:
      - Many fits: many.md
      - Pipelines: pipelines.md
      - Performance: performance.md
  - Reference:
      - Public names: reference.md
      - Inference formulas: inference-formulas.md
      - File format: file-format.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
