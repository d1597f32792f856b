site_name: nnsched
site_description: An async, multi-device scheduling runtime for neural networks
site_dir: build/site
use_directory_urls: false  # so that the built pages can be opened with no server

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - home-server.md
      - deploying.md
      - programs.md
      - exec.md
      - serving.md
      - functions.md
      - pytorch.md
      - gpus.md
      - fences-and-memory.md
      - state.md
      - observing.md
      - load-testing.md
      - testing-timeouts.md
      - migrating.md
      - drivers.md
  - Reference:
      - interface.md
      - reference/nnsched.md
      - reference/records.md
      - reference/ort.md
      - reference/dask.md
      - reference/pytest.md
      - reference/driver.md
      - reference/conformance.md
      - reference/commands.md
      - models.md
      - devices.md
      - benchmarks.md
  - Explanation:
      - scheduling.md
      - loading.md
      - placement.md
      - faults.md
      - architecture.md

theme:
  name: material
  font: false  # the theme's fonts would come from another site
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

hooks:
  - scripts/docs_commands.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true  # the fields of a record are described in its class's docstring
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list
