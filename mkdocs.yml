site_name: numpyro_natgrad
site_description: Natural-gradient variational inference for NumPyro, with nothing to tune
theme:
  name: readthedocs
use_directory_urls: false  # so that the site also opens from a folder

nav:
  - index.md
  - Using it:
      - switching.md
      - guides.md
      - grouped.md
      - diagnostics.md
      - gp.md
      - scale.md
      - limits.md
  - How it works:
      - method.md
      - rules.md
      - dual.md
      - code.md
  - Reference:
      - benchmarks.md
      - api.md
not_in_nav: /repository/
exclude_docs: |
  /outside_links.py
  __pycache__/

hooks:
  - docs/outside_links.py
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: sphinx
            docstring_options:
              warn_unknown_params: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
