# Build with `make docs`. It links the pages into docs_dir as they lie in the repository, so that the
# README is the home page, and every relative link works in both places.
site_name: jaxdeform
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false  # so that the site opens from disk too
exclude_docs: __pycache__/
watch: [jaxdeform]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - docs/index.md
  - Jobs:
      - docs/training.md
      - docs/porting.md
      - docs/detector.md
      - docs/resampling.md
      - docs/sequences.md
  - Help:
      - docs/troubleshooting.md
      - docs/frameworks.md
      - notebooks/README.md
  - Ops:
      - docs/deform_conv.md
      - docs/deform_aggregate.md
      - docs/deform_attention.md
      - docs/grid_sample.md
      - docs/splat.md
      - docs/resize.md
      - docs/ndimage.md
      - docs/roi_align.md
      - docs/boxes.md
      - docs/depthwise_conv.md
      - docs/normalize.md
      - docs/upsample_nearest.md
      - docs/block_expand.md
  - Reference:
      - docs/api.md
      - docs/implementations.md
      - docs/benchmarks.md
      - CHANGELOG.md
  - How it works:
      - docs/routes.md
      - docs/architecture.md

theme:
  name: material
  font: false  # which would be fetched from Google
  features: [content.code.copy, navigation.sections, toc.follow]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [manual/reference.py]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            # A module shows what its `__all__` names, and a class its members that have docstrings.
            filters: ["!^_", "^__call__$"]
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            heading_level: 3
            show_root_members_full_path: true
            show_root_toc_entry: false
            show_bases: false
            show_labels: false
            show_source: false
