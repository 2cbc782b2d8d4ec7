site_name: flexgemm
site_description: Matrix products for NVIDIA GPUs, written in Python
theme:
  name: readthedocs
  navigation_depth: 2
use_directory_urls: false  # so that the built pages can be opened as files

nav:
  - index.md
  - Starting:
      - tutorial.md
      - porting.md
      - examples.md
  - Topics:
      - usage.md
      - frameworks.md
      - dlpack.md
      - extending.md
      - precision.md
      - many.md
      - pairs.md
      - sparse.md
      - schedules.md
  - Reference:
      - api.md
      - differences.md
      - cli.md
      - performance.md
      - reliability.md
  - Development:
      - architecture.md
      - contributing.md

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
            docstring_style: null
            # The last are listed once, under their short names.
            filters: ["!^_", "^__call__$", "!^(Layout|Transform|Operator|Epilogue|TraceError)$"]
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
