# `mkdocs serve` shows the manual as a site. The hook makes the README its first page, and reads the menu from there.
site_name: gridwork
strict: true
hooks: [tools/manual/site_hook.py]
watch: [README.md]
theme: readthedocs
extra_css: [site.css]
plugins: [search]
markdown_extensions:
  - toc: { permalink: true }
not_in_nav: /repository/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
